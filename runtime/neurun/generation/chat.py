"""How a model wants its prompts, and how its answers end."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import NamedTuple

from neurun.errors import InputError, ModelError, needing_extra
from neurun.generation import sandbox
from neurun.generation.tokenizers import Tokenizer


class Affixes(NamedTuple):
    prefix: str = ""
    suffix: str = ""


class ChatFormat(NamedTuple):
    tokenizer: Tokenizer
    start: Sequence[int] = ()  # What a text begins with.
    stop_tokens: Sequence[int] = ()
    stop_texts: Sequence[str] = ()
    template: str = ""  # In Jinja. Without one, the affixes are used.
    template_starts: bool = False  # Whether the template alone decides how a chat begins.
    names: Mapping[str, str] = {}  # For the template: the text of `bos_token` and its like.
    user: Affixes = Affixes()  # The suffix goes on to open the model's turn.
    system: Affixes = Affixes()

    def tokens(self, prompt: str, system: str | None = None, raw: bool = False) -> list[int]:
        """A `raw` prompt is continued, not answered."""
        if raw and system is not None:
            raise InputError("a raw prompt takes no system message")
        start = list(self.start)
        if self.template and not raw:
            messages = [{"role": "system", "content": system}] if system is not None else []
            messages.append({"role": "user", "content": prompt})
            prompt = _rendered(
                self.template, {"messages": messages, "add_generation_prompt": True, **self.names}
            )
            start = [] if self.template_starts else start
        elif not raw:
            prompt = ("" if system is None else system.join(self.system)) + prompt.join(self.user)
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise InputError("the prompt is not valid Unicode", "give it in UTF-8") from None
        tokens = self.tokenizer.encode(prompt)
        return tokens if tokens[: len(start)] == start else start + tokens


def _rendered(template: str, variables: dict[str, object]) -> str:
    with needing_extra("llm", "a chat template"):
        import_module("jinja2")  # The other process could only say that it failed.
    request = json.dumps({"template": template, "variables": variables})
    done = subprocess.run(
        [sys.executable, "-P", sandbox.__file__], input=request, capture_output=True, text=True
    )
    answer = (
        {"error": f"it ran for over {sandbox.CPU_SECONDS} s"} if done.returncode else json.loads(done.stdout)
    )
    if "error" in answer:
        raise ModelError(f"the chat template failed: {answer['error']}", "--raw (raw=True) leaves it out")
    return answer["text"]
