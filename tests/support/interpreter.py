"""A pytest plug-in that turns on Triton's interpreter, which must happen before its import."""

import os

os.environ["TRITON_INTERPRET"] = "1"
