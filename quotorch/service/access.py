"""The token that a server and its clients share."""

import os
import re

from quotorch._util.errors import UserError


def token_from_environment() -> str | None:
    token = os.environ.get("QUOTORCH_TOKEN", "").strip()
    if not re.fullmatch("[!-~]*", token):
        raise UserError("QUOTORCH_TOKEN must be ASCII letters, digits and punctuation, with no spaces")
    return token or None
