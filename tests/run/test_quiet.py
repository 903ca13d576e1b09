from hangdog.supervise.detect.quiet import Quiet


def stepping(times, stall_after_s=None):
    quiet = Quiet(0.0, stall_after_s)
    for now in times:
        quiet.progressed(now)
    return quiet


def test_the_limit_is_two_minutes_until_the_job_has_come_back_from_a_longer_pause():
    assert stepping([1, 2, 30]).limit_s == 120
    assert stepping([1, 2, 302, 303]).limit_s == 900
    assert stepping([1, 2, 302], stall_after_s=15).limit_s == 15


def test_a_job_with_slow_steps_is_not_looked_at_during_each():
    assert stepping(range(1, 20)).look_is_due(19 + 2)
    assert not stepping(range(5, 100, 5)).look_is_due(95 + 6)
    assert stepping(range(60, 1200, 60)).look_is_due(1140 + 10)


def test_a_slow_start_does_not_put_off_the_first_look():
    assert stepping([40]).look_is_due(41)


def test_a_sign_of_life_puts_off_a_stall_but_not_a_look():
    quiet = stepping([1])
    quiet.lived(50)
    assert quiet.seconds(51) == 1
    assert quiet.look_is_due(51)
