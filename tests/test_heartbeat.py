import threading

from fednas.heartbeat import activity


def test_the_heartbeat_ends_with_its_activity():
    before = set(threading.enumerate())
    with activity(lambda: "Working"):
        (beat,) = set(threading.enumerate()) - before
    assert not beat.is_alive()
