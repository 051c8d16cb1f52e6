from tests.support.sampling import SEED, one_in


def test_seeds_repeat_their_share_and_between_them_cover_the_grid(monkeypatch):
    def share(seed):
        monkeypatch.setenv(SEED, str(seed))
        return frozenset(case.values for case in one_in(3, a=range(4), b=range(3)).args[1])

    monkeypatch.delenv("PP_ALL_CASES", raising=False)
    shares = list(map(share, range(20)))
    assert shares == list(map(share, range(20)))
    assert set(map(len, shares)) == {4}
    assert len(frozenset().union(*shares)) == 12
