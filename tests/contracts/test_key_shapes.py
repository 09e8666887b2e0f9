import pytest

from attestream_contracts.masking import MASK, mask_text

BEGINNINGS = {
    "Qx7" * 17: "sk- sk_live_ rk_live_ sk_test_ whsec_ ya29. ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- "
    "xoxb- xoxp- hf_ gsk_ npm_ pypi-",
    "Q7" * 8: "AKIA ASIA",
    "Qx7-_" * 7: "AIza",
    "Q2345" * 11: "SUA",
    f"{'0f' * 8}_{'0f' * 32}": "ats_",
    "hbGciOiJ9.hbGciOiJ9.Qx7": "eyJ",
    f" PRIVATE KEY-----\n{'Qx7+' * 16}\n-----END PRIVATE KEY-----": "-----BEGIN",
}


@pytest.mark.parametrize(
    "key", [start + rest for rest, starts in BEGINNINGS.items() for start in starts.split()]
)
def test_each_shape_of_key_is_masked_in_a_text_that_has_no_other_cue(key):
    assert mask_text(f"Use {key} here.") == f"Use {MASK} here."
