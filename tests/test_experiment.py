def test_the_same_seed_gives_the_same_bits(run):
    first, again, other = run(out="a"), run(out="b"), run("seed=1", out="c")
    assert first.results["state_sha256"] == again.results["state_sha256"]
    assert first.metrics == again.metrics
    assert first.results["state_sha256"] != other.results["state_sha256"]
