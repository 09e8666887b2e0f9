"""Masking well-known shapes of keys and passwords. Prose, code and encoded media stay as they are."""

import re
from collections.abc import Container
from functools import lru_cache
from typing import Any

MASK = "[masked]"

_SECRET_WORDS = (
    r"pass(?:word|wd|phrase)|secret|(?:api|access|secret|private|account|signing)[_-]?key"
    r"|(?:access|auth|api|bearer|refresh|session|id|github|slack|bot|hf)[_-]?token"
)
_SECRET_NAME = re.compile(
    rf"(?:{_SECRET_WORDS}|authorization|-token|(?-i:_TOKEN))$|^(?:token|pwd|(?:set-)?cookie)$", re.IGNORECASE
)
_SECRET_HEADER = re.compile(r"(?:proxy-)?authorization|(?:set-)?cookie|(?:x-)?api-key", re.IGNORECASE)

# Each shape stands under the words of which a match holds one: most texts have none, and that is seen
# sooner. Every pattern begins with literal text and has no nested repetition, so its time is linear.
_KEY_SHAPES = {
    # OpenAI, Anthropic and others. Not the end of a word ("task-"), unless that is an escape ("\nsk-").
    "sk-": r"sk-(?:(?<![A-Za-z]sk-)|(?<=\\.sk-)|(?<=%..sk-)|(?<=\dmsk-))[A-Za-z0-9_-]{20,}",
    "k_live_ k_test_ whsec_": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9]{24,}",  # Stripe
    "IA": r"A[KS]IA[A-Z0-9]{16}(?![A-Z0-9])",  # AWS
    "AIza ya29.": r"AIza[A-Za-z0-9_-]{35}|ya29\.[A-Za-z0-9_-]{20,}",  # Google
    "ghp_ gho_ ghu_ ghs_ ghr_": r"gh[pousr]_[A-Za-z0-9]{30,}",
    "github_pat_ glpat-": r"github_pat_[A-Za-z0-9_]{30,}|glpat-[A-Za-z0-9_-]{20,}",
    "xox": r"xox[abeprs]-[A-Za-z0-9-]{10,}",  # Slack
    "hf_ gsk_ npm_ pypi-": r"(?:hf|gsk|npm)_[A-Za-z0-9]{30,}|pypi-[A-Za-z0-9_-]{50,}",
    "ats_ SUA": r"ats_[0-9a-f]{16}_[0-9a-f]{64}|SUA[A-Z2-7]{55}(?![A-Z2-7])",  # our tokens, NATS users' keys
    # A JSON Web Token. Not inside a word, or each of many beginnings would be followed to the word's end.
    "eyJ": r"eyJ(?:(?<![A-Za-z0-9_-]eyJ)|(?<=\\.eyJ)|(?<=%..eyJ))"
    r"[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]*",
    "-----BEGIN": r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?P<armoured>(?s:(?!-----).)*+)"
    r"(?P<end>-----END [A-Z ]{0,50}-----)?",
}
_KEYS = re.compile("|".join(_KEY_SHAPES.values()))
_KEY_CUES = " ".join(_KEY_SHAPES).split()
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]*")
_KEY_MATERIAL = re.compile(r"[A-Za-z0-9+/]{32}|\A(?:\s|\\+[rn])++[A-Za-z0-9+/=]++(?:\s|\\+[rn])*+\Z")
_MIME_LINE_CHARS = (64, 76)
_BLOB_CHARS = 64
"""This much Base64 around the shape of a key shows that the shape is there by chance."""
_LONGEST_KEY_CHARS = 400

_AFTER_A_CUE = (
    ("://", re.compile(r"(://[^\s/:@]{0,256}+:)([^\s/]{1,256})(?=@)")),
    # Words have no digit, and no capital after their first letter.
    ("bearer ", re.compile(r"((?i:bearer) +)(?=[\w.~+/-]+?[0-9A-Z])([\w.~+/=-]{12,})", re.ASCII)),
    ("basic ", re.compile(r"""(?i)(authorization\\?["']?\s{0,3}[:=]\s{0,3}\\?["']?basic +)([a-z0-9+/=]+)""")),
)
_ASSIGNED = re.compile(
    rf"""(?P<name>{_SECRET_WORDS}|(?<=[?&_])(?<![be]os_|pad_|unk_)token)"""
    r"""(?P<sign>\\?["']?[ \t]{0,3}[:=][ \t]{0,3})"""
    r"""(?:[bf]?(?P<quote>\\?["'])(?P<quoted>(?:(?!(?P=quote))[^\n]){1,512}+)(?P=quote)"""
    r"""|\\?["'](?P<cut_off>[\w+/-][^\s"'\\]*+)(?!\\?["'])|(?P<bare>[^\s"'\\,;&=][^\s"'\\,;&]*))""",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"\$?\{.*|\$\(.*|\$[A-Z_][A-Z0-9_]*|\$\d|<[^>]*>?|%(?:s|\(\w+\)s|\w+%)|\[[A-Za-z ]*\]?|[\W_]*|[xX]+"
    r"|[A-Z_]*(?:PASSWORD|KEY|TOKEN|SECRET)|(?i:your[-_ ][a-z_ -]+)"
)
_EXPRESSION = re.compile(
    r"[(\[].*|[A-Za-z_][\w.:]*[(\[<].*|[A-Za-z_]+(?:(?:\??\.|->|::)[A-Za-z_]+)+!?|\d{1,3}"
    r"|(?i:none|null|nil|undefined|true|false|str|string|bytes|int|any|bool|text|secretstr|required|optional)"
)
_WORD = re.compile(r"[$@:]?(?:[^\W\d]+|[A-Za-z]+(?:_[A-Za-z]+\d*)+)")
_NAMES_A_SECRET = re.compile(r"(?i)pass|secret|key|token")
_VARIABLE = re.compile(r"(?i)pass|secret|key|token|cred|_|^.{1,5}$")
_HUMP = re.compile("[a-z][A-Z]")
_ENDS_A_VALUE = re.compile(r"[ \t]*(?:$|[\r\n,;#\"'\\]|\w+:)")
_GIVES_A_LOGIN = re.compile(r"(?i)\b(?:(?:with|using|use)(?: the)?|user(?:name)?:? (?!and )\S+(?: and)?) $")
_GOES_ON = re.compile(r" (?:and|then|to|for|on|at|in)\b")
# Searching for one literal word is many times quicker than `_ASSIGNED`, which most texts never need.
_ASSIGNMENT_CUES = [
    re.compile(rf"""{word}\\?["']?[ \t]{{0,3}}[:=]""")
    for word in ("pass(?:word|wd|phrase)", "secret", "key", "token")
]
_SHORTEST_SECRET_CHARS = 8


def mask(value: Any) -> Any:
    """A copy of JSON data with its secrets masked: by their shape, or by the name that they go under."""
    if isinstance(value, str):
        return mask_text(value)
    if isinstance(value, dict):
        return _mask_object(value)
    if isinstance(value, list):
        if len(value) == 2 and isinstance(value[0], str) and _SECRET_HEADER.fullmatch(value[0]):
            return [value[0], _mask_secret(value[1])]
        return [mask(item) for item in value]
    return value


def mask_fields(data: dict[str, Any], kept: Container[str]) -> tuple[dict[str, Any], list[str]]:
    """An event's data, masked but for the fields `kept`, and the names of the fields that this changed."""
    masked = _mask_object(data) | {name: value for name, value in data.items() if name in kept}
    return masked, [name for name, value in masked.items() if name not in data or value != data[name]]


def mask_if_secret(name: str, value: Any) -> Any:
    """By the name alone. What is inside the value is left to `mask`."""
    return _mask_secret(value) if _is_secret_name(name[-40:]) else value


def _mask_object(fields: dict[str, Any]) -> dict[str, Any]:
    masked: dict[str, Any] = {}
    for name, value in fields.items():
        is_secret = _is_secret_name(name[-40:]) and not (name == "token" and "logprob" in fields)
        shown = _KEYS.sub(_masked_key, name) if len(name) >= 20 else name
        unique = f"{shown} {len(masked)}" if shown in masked else shown
        masked[unique] = _mask_secret(value) if is_secret else mask(value)
    return masked


def _mask_secret(value: Any) -> Any:
    """An object under a secret's name describes it, as a JSON Schema does, and is not the secret."""
    if isinstance(value, list):
        return [_mask_secret(item) for item in value]
    is_binary = isinstance(value, dict) and value.keys() == {"base64"}
    return MASK if is_binary or (type(value) in (str, int) and value != "") else mask(value)


def mask_text(text: str) -> str:
    if len(text) < _SHORTEST_SECRET_CHARS:
        return text
    if any(map(text.__contains__, _KEY_CUES)):
        text = _KEYS.sub(_masked_key, text)
    lower = text.lower()
    for cue, pattern in _AFTER_A_CUE:
        if cue in lower:
            text = pattern.sub(_masked_after_cue, text)
    if (":" in text or "=" in text) and any(cue.search(lower) for cue in _ASSIGNMENT_CUES):
        text = _ASSIGNED.sub(_masked_assignment, text)
    return text


def _masked_key(found: re.Match[str]) -> str:
    if (armoured := found["armoured"]) is not None:
        return MASK if _KEY_MATERIAL.search(armoured) else found[0]  # or it is code that names the armour
    is_words = found[0].startswith(("sk-", "pypi-")) and not re.search("[0-9A-Z]", found[0])
    return found[0] if is_words or _is_inside_base64(found) else MASK


def _is_inside_base64(found: re.Match[str]) -> bool:
    text, (start, end) = found.string, found.span()
    before = _leading_base64(text[max(0, start - 2 * _BLOB_CHARS) : start][::-1])
    if not before or _leading_base64(found[0]) != found[0]:
        return False
    if len(found[0]) > _LONGEST_KEY_CHARS:  # the shape has no end of its own, and took the rest along
        return True
    after = _leading_base64(text[end : end + 2 * _BLOB_CHARS])
    around, follows = before + after, text[end + len(after) : end + len(after) + 1]
    is_line = len(around) + len(found[0]) in _MIME_LINE_CHARS and follows in ("\r", "\n")
    # A path has few capitals, and the name of a variable no small letters.
    is_random = sum(map(str.isupper, around)) / len(around) > 0.15 and not around.isupper()
    return is_random and (len(around) >= _BLOB_CHARS or is_line)


def _leading_base64(text: str) -> str:
    found = _BASE64.match(text)
    return found[0] if found else ""


def _masked_after_cue(found: re.Match[str]) -> str:
    return found[0] if _PLACEHOLDER.fullmatch(found[2]) else found[1] + MASK


def _masked_assignment(found: re.Match[str]) -> str:
    if not _assigns_a_secret(found):
        return found[0]
    quote = found["quote"] or ""
    return f"{found['name']}{found['sign']}{quote}{MASK}{quote}"


def _assigns_a_secret(found: re.Match[str]) -> bool:
    """Not a sentence that goes on after a colon, and not code that only says where the secret is."""
    before = found.string[max(0, found.start() - 40) : found.start()]
    is_colon = found["sign"].strip() == ":"
    in_sentence = is_colon and found["name"].lower() == "secret" and re.search(r"\w $", before) is not None
    if literal := found["quoted"] or found["cut_off"]:
        return not (_PLACEHOLDER.fullmatch(literal) or (in_sentence and " " in literal))
    value = found["bare"].rstrip(")]}.:?`*")
    if _PLACEHOLDER.fullmatch(value) or _EXPRESSION.fullmatch(value):
        return False
    if not _is_word(value.replace("-", "").rstrip("!") if in_sentence else value):
        return True
    return not in_sentence and _is_weak_password(value, found, before)


def _is_word(value: str) -> bool:
    """Random letters change their case more often than any name does."""
    is_random = 5 * len(_HUMP.findall(value)) > len(value) and not _NAMES_A_SECRET.search(value)
    return not is_random and _WORD.fullmatch(value) is not None


def _is_weak_password(word: str, found: re.Match[str], before: str) -> bool:
    """Whether one plain word is set as a configuration sets it, and is no variable, type or sentence."""
    sign, after = found["sign"], found.string[found.end() : found.end() + 40]
    is_name = not word.isalpha() or (not word.islower() and _NAMES_A_SECRET.search(word) is not None)
    if sign == "=":
        is_argument = ")" in found["bare"] or after.startswith(",") or re.search(r"(?:\(|, )\w*$", before)
        return not (_VARIABLE.search(word) if is_argument else "_" in word and _NAMES_A_SECRET.search(word))
    if len(word) > 5 and _GIVES_A_LOGIN.search(before) and _GOES_ON.match(after):
        return not is_name and found["name"].lower().startswith("pass")
    if not _ENDS_A_VALUE.match(after) or sign.lstrip("\\")[0] in "\"'":
        return False
    if "=" in sign:  # in an INI file, the name begins its line
        is_name |= _NAMES_A_SECRET.search(word) is not None
        return not is_name and re.search(r"(?:\A|\n)[\w-]*$", before) is not None
    is_listed = after.startswith((",", ";")) and _NAMES_A_SECRET.search(word) is not None
    return found["name"].isupper() or not (is_name or is_listed)


@lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))
