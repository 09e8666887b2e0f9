"""What is kept of cosigned checkpoints."""

from attestream_contracts.api.queries import GetCosigned
from attestream_contracts.proof.checkpoint import Checkpoint
from attestream_contracts.proof.cosignature import Cosigner
from attestream_contracts.proof.policy import read_policy
from attestream_services.notary.rounds import DAY_S, HOUR_S, Round, RoundFiles, Search, thin

A, B = Cosigner("a", b"a" * 32), Cosigner("b", b"b" * 32)
MIDNIGHT = 20_000 * DAY_S
ORIGIN = "attestream/aa/default/1"


def round_at(second, *witnesses):
    """The log has as many lines as seconds have passed."""
    text = Checkpoint("aa", "default", 1, second, bytes(32)).text
    return Round(
        (MIDNIGHT + second) * 10**6, text, [each.cosign(text, MIDNIGHT + second) for each in witnesses]
    )


def found(files, quorum="a", **times):
    policy = read_policy(f"witness a {A.key}\nwitness b {B.key}\nquorum {quorum}")
    query = GetCosigned(**{name: str(MIDNIGHT + second) for name, second in times.items()})
    kept = Search(query, policy, ORIGIN).in_files(files)
    return kept and kept.checkpoint.size


def test_old_rounds_are_thinned_to_the_ends_of_each_hour_and_no_quorum_is_lost():
    rounds = [round_at(second, A, *[B] * (second == 1800)) for second in range(0, 2 * HOUR_S, 600)]
    kept = thin(rounds, MIDNIGHT + 3 * DAY_S)
    assert [each.checkpoint.size for each in kept] == [0, 1800, 3000, 3600, 6600]
    assert thin(rounds, MIDNIGHT + 2 * HOUR_S) == rounds


def test_the_files_thin_themselves_and_still_bound_whole_hours_closely(tmp_path):
    files = RoundFiles(tmp_path)
    for second in (*range(0, 3 * HOUR_S, 600), DAY_S, 3 * DAY_S):
        files.keep(round_at(second, A))
    assert len(list(files.backwards())) == 3 * 2 + 2
    assert (found(files, before=HOUR_S), found(files, since=HOUR_S)) == (3000, 3600)
    assert (found(files, before=3 * DAY_S), found(files, since=DAY_S + 1)) == (DAY_S, 3 * DAY_S)
    assert (found(files, before=0), found(files, "b", since=0)) == (None, None)


def test_only_the_bound_of_a_period_goes_without_the_monitor(tmp_path):
    files, since = RoundFiles(tmp_path), str(MIDNIGHT)
    files.keep(round_at(1, A))
    files.keep(round_at(2, A, B))
    policy = read_policy(f"witness a {A.key}\nmonitor b {B.key}\nquorum a")
    queries = GetCosigned(since=since), GetCosigned(since=since, size=0)
    assert [Search(each, policy, ORIGIN).in_files(files).checkpoint.size for each in queries] == [1, 2]
    while_it_is_away = round_at(3, A)
    assert Search(queries[1], policy, ORIGIN).best(None, [while_it_is_away]) is while_it_is_away


def test_a_line_that_a_crash_cut_short_costs_only_itself(tmp_path):
    files = RoundFiles(tmp_path)
    files.keep(round_at(1, A))
    files.keep(round_at(2, A))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    files.keep(round_at(3, A))
    files.keep(round_at(3, A, B))
    assert [(each.checkpoint.size, len(each.cosignatures)) for each in files.backwards()] == [(3, 2), (1, 1)]
