"""Renders a chat template, which comes from the model's file and is not trusted.

Jinja's sandbox keeps a template from the system, but not from endless loops or huge strings. So this file
runs as a script, in a process with limits, and imports nothing of the package.
"""

import json
import resource
import sys
from datetime import datetime
from typing import Any

CPU_SECONDS = 3
MEMORY_BYTES = 512 << 20
MAX_ADDED_CHARACTERS = 1 << 20


def _render(template: str, variables: dict[str, Any]) -> str:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise TemplateError(message)

    # As in Hugging Face's transformers, for which the templates are written.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    text = jinja.from_string(template).render(variables)
    if len(text) > len(str(variables)) + MAX_ADDED_CHARACTERS:
        refuse(f"it gives {len(text):,} characters")
    return text


if __name__ == "__main__":
    for kind, most in ((resource.RLIMIT_CPU, CPU_SECONDS), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        current = resource.getrlimit(kind)[0]
        resource.setrlimit(kind, (most if current == resource.RLIM_INFINITY else min(most, current),) * 2)
    try:
        answer = {"text": _render(**json.load(sys.stdin))}
    except Exception as error:
        answer = {"error": str(error)[:200] or type(error).__name__}
    json.dump(answer, sys.stdout)
