import base64
import io
import json
import random
import sqlite3
import sys
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from typing import Annotated

import attrs
import pydantic
import pydantic.v1
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream.testing import RecordingLedger
from attestream_contracts import capture as _capture
from attestream_contracts.masking import MASK, mask, mask_text


@dataclass
class Point:
    x: int


class Login(pydantic.BaseModel):
    user: str
    pin: pydantic.SecretStr


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def cycle():
    value = [1]
    value.append(value)
    return value


def recorded(value, **options):
    ledger = RecordingLedger(strict=True, **options)
    run = ledger.run()
    run.step("step", output=value)
    return ledger.steps(run.id)[0].get("output")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Point(1), {"x": 1}),
        (Login(user="a", pin="1234"), {"user": "a", "pin": "SecretStr('**********')"}),
        (namedtuple("Pair", "a b")(1, 2), {"a": 1, "b": 2}),
        (datetime(2026, 5, 22, tzinfo=UTC), "2026-05-22T00:00:00+00:00"),
        (b"text", "text"),
        (b"\xff\x00", {"base64": "/wA="}),
        ({3, "a", 1}, [1, 3, "a"]),
        ({"a": 1}.values(), [1]),
        ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
        pytest.param(10**400, 10**400, id="large"),
        pytest.param(2**20000, hex(2**20000), id="huge"),
        ("a\x00b", "a\x00b"),
        ({"\ud800": "\udfff"}, {"\\ud800": "\\udfff"}),
        ({1: "a", "1": "b", (1, 2): "c"}, {"1": "a", "1'": "b", "(1, 2)": "c"}),
        (cycle(), [1, "<cycle: list>"]),
        pytest.param(Unprintable(), "<Unprintable whose repr raised RuntimeError>", id="unprintable"),
        ([Decimal("1.10"), PurePosixPath("/a"), Enum("Colour", {"RED": "red"}).RED], ["1.10", "/a", "red"]),
        (KeyError("k"), {"type": "KeyError", "message": "'k'"}),
    ],
)
def test_any_value_is_recorded_readably(value, expected):
    assert recorded(value) == expected


@dataclass
class Door:
    room: int = 12
    code: str = field(default="hidden", repr=False)


@attrs.define
class Safe:
    code: str = attrs.field(default="hidden", repr=False)
    owner: str = attrs.field(default="hidden", repr=lambda name: name[0])


class Patient(pydantic.BaseModel):
    ward: str = "B"
    diagnosis: str = pydantic.Field("hidden", repr=False)
    notes: str = pydantic.Field("hidden", exclude=True)


class OldPatient(pydantic.v1.BaseModel):
    ward: str = "B"
    diagnosis: str = pydantic.v1.Field("hidden", repr=False)


class Card(pydantic.BaseModel):
    number: str = "hidden"
    holders: list[Patient] = [Patient()]

    @pydantic.field_serializer("number")
    def last_two(self, number):
        return number[-2:]


@pydantic.dataclasses.dataclass
class Wallet:
    pins: list[Annotated[str, pydantic.PlainSerializer(len, when_used="json")]]


class Broken(pydantic.BaseModel):
    number: str = "hidden"

    @pydantic.model_serializer
    def fails(self):
        raise KeyError


@dataclass
class Account:
    owner: str = "Ada"
    pin: str | None = "hidden"

    def __repr__(self):
        return f"Account({self.owner[:50]})"


class Member(pydantic.BaseModel):
    pin: str = "hidden"

    def __repr_args__(self):
        return [("pin", "***")]


class Purse(Card):
    holders: list[Account] = [Account()]


class Pin(str):
    def __repr__(self):
        return "***"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Account(), "Account(Ada)"),
        (Account("Ada" * 50, None), {"owner": "Ada" * 50, "pin": None}),
        (Member(), "Member(pin='***')"),
        (Purse(), {"number": "en", "holders": ["Account(Ada)"]}),
        (Pin("hidden"), "***"),
        (Door(), {"room": 12}),
        (Safe(), {"owner": "h"}),
        (Patient(), {"ward": "B"}),
        (OldPatient(), {"ward": "B"}),
        (Card(), {"number": "en", "holders": [{"ward": "B"}]}),
        (Wallet(["hidden"]), {"pins": [6]}),
        (Broken(), "<Broken whose serializer raised PydanticSerializationError>"),
    ],
)
def test_what_an_object_hides_is_not_recorded(value, expected):
    assert recorded([value]) == [expected]


def test_an_object_whose_repr_is_an_outline_is_recorded_by_its_content():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert recorded([db.execute("SELECT 1 AS n").fetchone(), io.StringIO("text")]) == [{"n": 1}, "text"]


_LEAVES = st.none() | st.integers() | st.floats() | st.binary() | st.text(st.characters()) | st.decimals()


@given(
    st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner))
)
def test_the_ledger_takes_whatever_is_captured(value):
    assert recorded(value, mask=False) == _capture.capture(value)


def test_deep_and_endless_structures_are_cut_off(monkeypatch):
    monkeypatch.setattr(_capture, "MAX_VALUES", 1000)
    deep = wide = [0] * 100
    for _ in range(5000):
        deep = [deep]
    for _ in range(10):
        wide = [wide] * 100
    for value in (deep, wide):
        assert "<not captured: list>" in json.dumps(recorded(value))


def test_an_iterator_is_not_consumed():
    numbers = iter([1])
    recorded(numbers)
    assert list(numbers) == [1]


# Put together here, so that no scanner takes this file for a leak.
KEYS = [
    "sk-" + "ant-api03-" + "a1" * 20,
    "sk_" + "live_" + "a1" * 12,
    "AK" + "IA" + "A1" * 8,
    "AI" + "za" + "a" * 35,
    "gh" + "p_" + "a1" * 18,
    "xo" + "xb-" + "12345678-abcdef",
    "hf" + "_" + "a1" * 17,
    "ats_" + "a1" * 8 + "_" + "b2" * 32,
    "SUA" + "B" * 55,
    "ey" + "JhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl",
    "-----BEGIN RSA " + "PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----",
]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("around", ["{}", "use {} now", 'said "\\n{}"', "a%20{} b"])
def test_a_key_is_masked_by_its_shape(key, around):
    assert mask_text(around.format(key)) == around.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        "postgres://app:{}@db/main",
        "Authorization: Bearer {}",
        "Authorization: Basic {}",
        "DB_PASSWORD={} ./run",
        '{{"api_key": "{}", "n": 1}}',
        '{{\\"secret\\": \\"{}\\"}}',
        "/cb?token={}&page=2",
        "Login(password=b'{}')",
        'cut off at password="{}',
        "The secret: {} is for the staging hook",
        "connect(user='app', password={})",
    ],
)
def test_a_password_is_masked_by_what_comes_before_it(text):
    masked = mask_text(text.format("hunter2hunter2"))
    assert "hunter" not in masked
    assert masked.startswith(text.format(MASK).partition(MASK)[0].rstrip("b'\""))


@pytest.mark.parametrize(
    "text",
    [
        "POSTGRES_PASSWORD=swordfish ./run",
        "host=db password=swordfish dbname=app",
        "environment:\n  POSTGRES_PASSWORD: MySecretSwordfish\n  password: mysecretswordfish\n",
        "Login(user=app, password=swordfish)",
        "Server=db;Password=swordfish;",
        "db:\n  password: swordfish\n  port: 1",
        "[db]\npassword = swordfish\n",
        "my password: swordfish, thanks",
        "log in with password: swordfish and open the report",
        "try user: bob and password: swordfish on staging",
        "password: $w0rdfish!",
        'password = "a swordfish too"',
        "secret: sWoRdfish is it",
    ],
)
def test_a_weak_password_is_masked_too(text):
    assert "fish" not in mask_text(text)


@pytest.mark.parametrize("key", KEYS[:7])
@pytest.mark.parametrize(
    "before", ["\x1b[32m", "key%3D", "MY_KEY_", "https://example.com/" + "projects/" * 12]
)
def test_what_comes_right_before_a_key_does_not_hide_it(key, before):
    assert mask_text(before + key) == before + MASK


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
def test_an_image_that_holds_the_shape_of_a_key_by_chance_is_left_alone(encode):
    chance = random.Random(7)
    for shape in ("AI" + "za" + "Qw7k" * 9, "AK" + "IA" + "A1" * 8 + "aaaa", "/sk-" + "Qw7k" * 9):
        pixels = chance.randbytes(57 * 20 + 9) + base64.urlsafe_b64decode(shape) + chance.randbytes(999)
        image = "data:image/png;base64," + encode(pixels).decode()
        assert mask_text(f"{image} {KEYS[0]}") == f"{image} {MASK}"


def test_a_value_is_masked_by_its_name():
    names = ("password", "X-Api-Key", "clientSecret", "token", "VAULT_TOKEN", "X-Vault-Token", "Cookie")
    assert mask(dict.fromkeys(names, "abc")) == dict.fromkeys(names, MASK)
    assert mask({"Authorization": ["Basic abc"]}) == {"Authorization": [MASK]}
    assert mask([["authorization", "Basic abc"]]) == [["authorization", MASK]]
    assert recorded({"private_key": b"\xff\xfe"}) == {"private_key": MASK}
    assert list(mask({KEYS[0]: 1, KEYS[1]: 2}).values()) == [1, 2]


@pytest.mark.parametrize(
    "value",
    [
        "the task-oriented-dialogue-systems-survey",
        "the bearer of bad news forgot the password",
        "max_tokens=4096, input_tokens: 12",
        "https://example.com:8080/a@b",
        'if password == "": ask()',
        "9f2c" * 16,
        "the secret: is in the sauce",
        "class A:\n    api_key: OpenAIKey\n    def set(self, value):\n        self.password = value\n",
        "Args:\n    api_key: OpenAI API key, as in api_key='your-api-key' or amqp://USER:PASSWORD@HOST",
        "Here is her secret: patience.",
        'The secret: "add salt late"',
        "Forgot your password: click the link below",
        "Trouble with password: go to settings. Username and password: stored in the vault",
        "It uses Bearer authentication/authorization, and sk-learn-compatible-estimators-too",
        "def login(user, password: str, api_key: Optional[str] = None, secret=None) -> None:",
        "api_key = os.environ['KEY']\npassword = getpass()\nself.password = password\n",
        "Client(api_key=api_key, password=pw, secret=settings.SECRET, access_token=ACCESS_TOKEN)",
        "const client = new Client({ apiKey: process.env.API_KEY, password: userPassword });",
        'DB_PASSWORD=${DB_PASSWORD} API_KEY="$API_KEY" run postgres://app:${PASS}@db --password=<yours>',
        'password: ${{ secrets.DB }}\npad_token="<pad>", eos_token=2',
        'if pem.startswith("-----BEGIN ' + 'PRIVATE KEY-----"):\n    load(pem)',
        {"max_tokens": 5, "key": "name", "next_page_token": "p2", "password": None},
        {"token": "Hello", "logprob": -0.1},
        {"properties": {"password": {"type": "string"}}, "required": ["password", "email"]},
    ],
)
def test_ordinary_content_is_left_alone(value):
    assert mask(value) == value


@pytest.mark.parametrize(
    "piece",
    [
        "eyJ",
        "\\neyJ",
        "eyJaaaaaaaa.",
        "://a:",
        "bearer ",
        "password='",
        'token\\"',
        "-----BEGIN ",
        "ask-",
        "bearer a",
        "secret:a(",
        "/AIza",
        "-----BEGIN " + "PRIVATE KEY-----\n",
        " ",
    ],
)
def test_masking_a_megabyte_of_near_misses_ends(piece):
    """Quadratic time would take hours, and meet the test's timeout."""
    assert mask_text("bearer key " + piece * (2**20 // len(piece))).startswith("bearer ")


def test_a_step_says_which_of_its_fields_were_masked(ledger):
    with ledger.run() as run:
        with run.tool("log in", input={"password": "hunter2"}) as call:
            call.output = KEYS[0]
        run.step("plain", input="the secret: is in the sauce")
    assert [step.get("masked") for step in ledger.steps(run.id)] == [["input", "output"], None]


def test_masking_can_be_turned_off():
    assert recorded(KEYS[0], mask=False) == KEYS[0]


def test_an_errors_message_is_masked(ledger):
    with pytest.raises(ValueError, match="rejected"), ledger.run() as run, run.tool("call"):
        raise ValueError(f"{KEYS[0]} was rejected")
    assert KEYS[0] not in json.dumps(ledger.events())


def test_the_redact_hook_may_change_the_event_or_return_another():
    def in_place(event):
        event["data"].pop("output", None)

    def anew(event):
        return {**event, "data": {**event["data"], "output": {"seen"}}}

    assert recorded("name", redact=in_place) is None
    assert recorded("name", redact=anew) == ["seen"]


@pytest.mark.parametrize("hook", [lambda event: 1 / 0, lambda event: "nonsense", sys.exit])
def test_a_failing_hook_withholds_content_and_keeps_the_run_whole(hook, caplog):
    ledger = RecordingLedger(redact=hook)
    with ledger.run("Ann", labels={"who": "Ann"}) as run:
        run.step("greet Ann", output="Ann")
        run.finish("Ann")
    assert "Ann" not in json.dumps(ledger.events()) + caplog.text
    assert (ledger.get_run(run.id).stop_reason, ledger.get_run(run.id).step_count) == ("completed", 1)


def test_private_content_and_errors_that_may_quote_it_become_attachments(ledger):
    with pytest.raises(KeyError), ledger.run("Ann", private=True) as run, run.tool("find", input="Ann"):
        raise KeyError("Ann")
    assert set(ledger.get_run(run.id).attachments) == {"input", "summary", "result"}
    assert set(ledger.steps(run.id)[0]["attachments"]) == {"input", "error"}


def test_a_source_that_no_event_could_carry_is_an_error():
    with pytest.raises(ValueError, match="source must be"):
        RecordingLedger(source="\ud800")
