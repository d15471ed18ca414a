"""OpenAI's /v1/models."""

from minispec.server.http.body import Json
from minispec.server.routes.common.served import ServedModel


def list_all(served: ServedModel) -> Json:
    return {"object": "list", "data": [describe(served, name) for name in served.names]}


def describe(served: ServedModel, name: str) -> Json:
    served.check_name(name)
    return {
        "id": name if name in served.names else served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "minispec",
        "root": served.backend.model,
        "max_model_len": served.backend.max_model_len,
    }
