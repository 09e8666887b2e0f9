"""The erasure begins before this folder's first test. This file is named to come last, and so wait least."""

import pytest

from attestream_contracts.limits import CLUSTER_ERASURE_S


@pytest.mark.timeout(CLUSTER_ERASURE_S + 120)
def test_a_destroyed_key_leaves_every_servers_files_by_the_deadline(files_left):
    assert files_left.result() == []
