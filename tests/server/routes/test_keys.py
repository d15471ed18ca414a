"""No API key can learn another's text from a prefix cache, at the target or at its drafter."""

import re

from tests.support.engines import random_prompts
from tests.support.servers import PATIENCE_S, Server, eventually

# A drafter shows its hits only by its timing, so this one says them as each session ends.
TELLING = """
from minispec.draft import main
from minispec.spec.drafter.drafter import Drafter

end = Drafter.end

def tell(self, key):
    if (session := self.sessions.get(key)) and session.cached_tokens is not None:
        print(f"hit {session.cached_tokens} under {session.table.salt};", flush=True)
    end(self, key)

Drafter.end = tell
main()
"""
PATIENT = ["--spec-policy=ordinary", f"--draft-timeout-ms={PATIENCE_S * 1000}"]
KEYS = ("first-key", "second-key")


def test_each_key_has_its_own_prefix_cache(target, drafter, tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('k')}/link"
    [prompt] = random_prompts([65])
    with (
        Server("draft", drafter, "--target", address, launcher=["-c", TELLING]) as small,
        Server("target", target, "--draft-listen", address, *PATIENT, "--api-key", *KEYS) as big,
    ):
        big.wait_for_drafters(1)

        def sessions():
            return re.findall(r"hit (\d+) under .* (\w*);", small.log)

        def hits(key, salt=None):
            """At the target, and at the drafter."""
            big.http.headers["Authorization"] = f"Bearer {key}"
            before = len(sessions())
            usage = big.complete(prompt, 16, cache_salt=salt)["usage"]
            eventually(lambda: len(sessions()) > before)
            return usage["prompt_tokens_details"]["cached_tokens"], int(sessions()[before][0])

        first, second = KEYS
        assert [hits(first), hits(first)] == [(0, 0), (64, 64)]
        on_the_link = sessions()[0][1]
        assert [hits(second, on_the_link), hits(second), hits(second)] == [(0, 0), (0, 0), (64, 64)]
        assert [hits(first, "a"), hits(second, "a"), hits(first, "a")] == [(0, 0), (0, 0), (64, 64)]
        for salt in ("", "x" * 1025):
            assert big.post(prompt=prompt, cache_salt=salt).status_code == 400
        assert not any(key in small.log + big.log for key in KEYS)
