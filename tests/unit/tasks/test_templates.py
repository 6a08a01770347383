import threading

from lm_eval.utils import env

from moeval.tasks.templates import compiled_once


def test_a_template_is_compiled_once_inside_and_anew_outside():
    with compiled_once():
        assert env.from_string("{{a}}") is env.from_string("{{a}}")
    assert env.from_string("{{a}}") is not env.from_string("{{a}}")


def test_a_template_with_globals_keeps_its_own():
    with compiled_once():
        assert [env.from_string("{{a}}", globals={"a": a}).render() for a in "xy"] == ["x", "y"]


def test_two_threads_leave_lm_eval_as_they_found_it():
    entered, first_left = threading.Event(), threading.Event()

    def outlast_the_first():
        with compiled_once():
            entered.set()
            first_left.wait()

    second = threading.Thread(target=outlast_the_first)
    with compiled_once():
        second.start()
        entered.wait(0.2)
    first_left.set()
    second.join()
    assert "from_string" not in vars(env)
