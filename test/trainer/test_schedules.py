import warnings

import pytest

import rlkit
from rlkit import CheckpointError, Cosine, Linear, Piecewise
from rlkit.trainer.schedules import parse_schedule
from test.trainer.toys import ReplayAdder, Ticks, hook, make_trainer


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (Linear(1, 0), {0: 1, 250: 0.75, 1000: 0, 5000: 0}),
        (Linear(1, 0.2, until="10%"), {50: 0.6, 100: 0.2, 900: 0.2}),
        (Linear(0, 1, until=4000), {1000: 0.25, 4000: 1, 4001: 1}),
        (Cosine(1, 0), {0: 1, 250: 0.5 + 2**0.5 / 4, 500: 0.5, 1000: 0, 1500: 0}),
        (Piecewise([(100, 1), (200, 3), ("100%", 1)]), {0: 1, 150: 2, 600: 2, 2000: 1}),
    ],
)
def test_values_and_text_form(schedule, values):
    assert {steps: schedule(steps, 1000) for steps in values} == pytest.approx(values)
    assert parse_schedule(str(schedule)) == schedule
    assert type(parse_schedule(str(schedule))) is type(schedule)


@pytest.mark.parametrize(
    "text",
    ["linear:1", "line:1,0", "linear:a,0", "linear:1,0,0.5", "linear:1,nan", "piecewise:5=1,2=0"],
)
def test_bad_text_is_refused_with_the_right_forms(text):
    with pytest.raises(ValueError, match=r"not a schedule.*linear:START,END"):
        parse_schedule(text)


def test_a_fraction_is_not_mistaken_for_steps():
    with pytest.raises(ValueError, match="16%"):
        Linear(1, 0, until=0.16)


def test_each_update_uses_the_value_at_the_start_of_its_data():
    trainer = make_trainer(schedules={"lr": Linear(1, 0)})
    trainer.run(40)
    assert trainer.policy.weight.item() == 1 + 0.75 + 0.5 + 0.25
    assert trainer.result["schedules"] == {"lr": 0.25}


def test_off_policy_schedules_move_within_an_iteration():
    seen = []
    watch = hook(on_update_end=lambda trainer, losses: seen.append(trainer.policy.lr))
    schedules = {"lr": lambda env_steps: env_steps}
    make_trainer(ReplayAdder, iteration_steps=32, schedules=schedules, callbacks=watch).step()
    assert seen == [20, 24, 28]


def test_an_extended_run_stays_at_the_last_value():
    trainer = make_trainer(schedules={"lr": Linear(1, 0.5)})
    trainer.run(20)
    trainer.run(100)
    assert trainer.schedule_steps == 20
    assert trainer.policy.weight.item() == 1 + 0.75 + 8 * 0.5


def test_extending_a_run_whose_rate_is_zero_warns_and_assigning_mends_it():
    trainer = make_trainer(schedules={"lr": Linear(1, 0)})
    with warnings.catch_warnings(action="error"):
        trainer.run(20)
    with pytest.warns(UserWarning, match="lr has decayed to zero"):
        trainer.run(40)
    assert trainer.policy.weight.item() == 1.5
    trainer.policy.lr = 2.0
    with warnings.catch_warnings(action="error"):
        trainer.run(60)
    assert trainer.policy.weight.item() == 5.5
    assert trainer.result["schedules"] == {}


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_assigning_the_value_that_a_presets_schedule_starts_at_ends_it(is_pinned, is_resumed):
    settings = {"num_envs": 1, "rollout_steps": 8, "batch_size": 8, "epochs": 1, "capture": False}
    trainer = rlkit.train("ppo", Ticks, 0, lr="linear:1e-3,0,32", progress=False, **settings)
    if is_pinned:
        trainer.policy.lr = 1e-3
    if is_resumed:
        saved = trainer.save()
        trainer = rlkit.load(saved, env=Ticks, capture=False)
        trainer.restore(saved)
    trainer.run(24)
    assert trainer.policy.lr == (1e-3 if is_pinned else 5e-4)


def test_a_schedule_outlasts_a_restore_to_its_start():
    trainer = make_trainer(schedules={"lr": Linear(1, 0)})
    trainer.restore(trainer.save())
    assert trainer.run(40)["schedules"] == {"lr": 0.25}


def test_stepping_a_run_of_unknown_length_warns_that_schedules_wait():
    trainer = make_trainer(schedules={"lr": Linear(1, 0)})
    trainer.step()
    with pytest.warns(UserWarning, match="schedule_steps"):
        assert trainer.step()["schedules"] == {"lr": 1}


def test_restore_brings_schedules_back_but_never_functions():
    source = make_trainer(schedules={"lr": Linear(1, 0)}, schedule_steps=40)
    source.run(20)
    trainer = make_trainer()
    trainer.restore(source.save())
    trainer.run(40)
    assert trainer.policy.weight.item() == 2.5

    saved = make_trainer(schedules={"lr": lambda env_steps: 1.0}).save()
    with pytest.raises(CheckpointError, match="schedules lr with a function"):
        trainer.restore(saved)
    assert trainer.env_steps == 40


def test_only_numbers_that_exist_can_be_scheduled():
    with pytest.raises(ValueError, match="no 'rate' to schedule"):
        make_trainer(schedules={"rate": Linear(1, 0)})
    with pytest.raises(TypeError, match="must be Linear"):
        make_trainer(schedules={"lr": 0.1})


@pytest.mark.parametrize(
    "go", [lambda trainer: trainer.run(iterations=5), lambda t: [t.step() for _ in range(5)]]
)
def test_a_rate_that_reaches_zero_warns_once_whatever_drives_the_run(go):
    with pytest.warns(UserWarning, match="lr has decayed to zero by step 20") as heard:
        go(make_trainer(schedules={"lr": Linear(1, 0, until=20)}))
    assert len(heard) == 1


def test_a_rate_that_waits_at_zero_before_it_rises_does_not_warn():
    with warnings.catch_warnings(action="error"):
        make_trainer(schedules={"lr": "piecewise:0=0,20=0,30=1"}).run(iterations=5)
