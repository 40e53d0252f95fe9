"""`--set`, `--config` and an edited run.json."""

import json
import os
import pickle
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch as th
import yaml
from stable_baselines3 import DQN, PPO, TD3

import replaybank
from replaybank.runs import training
from replaybank.runs.config import arguments, request
from replaybank.runs.config.settings import ALGORITHMS, Settings
from replaybank.runs.policies.policy_loading import from_file, from_run
from replaybank.runs.policies.saved_policy import SavedPolicy
from tests.cli.commands import COUNTER, GOALS, NEVER, command, record, refusal, saved_buffer

SHORT = "--steps", 16, "--eval-episodes", 0, "--out", "run"
ZOO = Path(find_spec("rl_zoo3").origin).parent / "hyperparams"


def sets(*assignments):
    return [word for each in assignments for word in ("--set", each)]


def test_set_reaches_the_algorithm_its_policy_and_its_buffer():
    words = sets(
        "learning_rate=lin_1e-3",
        "gamma=9e-1",
        "buffer_size=1e2",
        "n_steps=2",
        "train_freq=[1, episode]",
        "policy_kwargs.net_arch=[5,6]",
        "policy_kwargs.activation_fn=Tanh",
        "policy_kwargs.optimizer_class=torch.optim:RMSprop",
        "policy_kwargs.optimizer_kwargs.eps=0.25",
        "replay_buffer_kwargs.alpha=0.3",
    )
    assert command("train", COUNTER, "--prioritized", *words, *SHORT) == 0
    assert command("train", "--resume", "run", *words, "--steps", 30) == 0
    model, buffer = DQN.load("run/model.zip"), saved_buffer("run")
    assert (model.gamma, model.lr_schedule(0.5), model.train_freq.unit.value) == (0.9, 5e-4, "episode")
    assert [layer.out_features for layer in model.q_net.q_net[::2]] == [5, 6, 3]
    assert isinstance(model.q_net.q_net[1], th.nn.Tanh) and type(model.policy.optimizer) is th.optim.RMSprop
    assert model.policy.optimizer.param_groups[0]["eps"] == 0.25
    assert (buffer.alpha, buffer.n_steps, buffer.gamma, buffer.buffer_size) == (0.3, 2, 0.9, 100)


def test_td3_explores_with_noise():
    assert (
        command("train", "Pendulum-v1", "--algo", "td3", *sets("noise_std=0.3", "batch_size=4"), *SHORT) == 0
    )
    model = TD3.load("run/model.zip")
    assert model._n_updates == 15 and "sigma=[0.3]" in repr(model.action_noise)


def test_n_steps_is_ppos_rollout():
    assert command("train", COUNTER, "--algo", "ppo", *sets("n_steps=3", "n_envs=2"), *SHORT) == 0
    assert PPO.load("run/model.zip").n_steps == 3 and "n_steps" not in record("run")["settings"]


def test_her():
    words = sets("replay_buffer_class=HerReplayBuffer", "replay_buffer_kwargs.n_sampled_goal=2")
    assert command("train", GOALS, *words, *sets("learning_starts=6", "train_freq=4"), *SHORT) == 0
    assert (type(saved_buffer("run")), saved_buffer("run").n_sampled_goal) == (
        replaybank.CompressedHerReplayBuffer,
        2,
    )


def test_a_flag_beats_the_file_which_beats_the_preset():
    text = (
        f"env_id: {COUNTER}\nsteps: 1e3\nseed: 7\ngamma: 0.5\ntau: 0.5\npolicy_kwargs: {{activation_fn: ELU}}"
    )
    Path("file.yaml").write_text(text)
    assert command("train", "--config", "file.yaml", *sets("tau=0.25"), *SHORT) == 0
    settings, chosen = record("run")["settings"], record("run")["hyperparameters"]
    assert (settings["steps"], settings["seed"]) == (16, 7)
    assert (chosen["gamma"], chosen["tau"], chosen["batch_size"]) == (0.5, 0.25, 64)
    assert chosen["policy_kwargs"] == {"net_arch": [256, 256], "activation_fn": "ELU"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding):
    text = (
        "# für später\r\n---\r\nlearning_rate: 1e-4  # low\r\n\r\nbuffer-size: 1_000\r\ntarget_kl: None\r\n"
    )
    Path("file.yaml").write_bytes(text.encode(encoding))
    assert request.combine({}, (), Path("file.yaml")) == (
        Settings(buffer_size=1000),
        {"learning_rate": 1e-4, "target_kl": None},
    )


SCALARS = {
    "010": 10,
    "0o10": 8,
    "0x10": 16,
    "1e3": 1000.0,
    "12:30": "12:30",
    "2024_01": "2024_01",
    "2024-01-02": "2024-01-02",
    "NO": "NO",
    "off": "off",
    "=": "=",
    "<<": "<<",
    "True": True,
    "None": None,
    "'010'": "010",
    "[010, no]": [10, "no"],
}


@pytest.mark.parametrize(("text", "value"), SCALARS.items())
def test_values_are_yaml_1_2(text, value):
    Path("file.yaml").write_text(f"env_args:\n  task: {text}")
    for assignments, path in [((), Path("file.yaml")), ([f"env_args.task={text}"], None)]:
        assert repr(request.combine({}, assignments, path)[0].env_args) == repr({"task": value})


def test_a_file_may_merge_mappings_and_override_their_keys():
    Path("file.yaml").write_text("default: &all {gamma: 0.5, tau: 0.5}\nOwn-v0:\n  <<: *all\n  tau: 0.25")
    assert request.combine({"env_id": "Own-v0"}, (), Path("file.yaml"))[1] == {"gamma": 0.5, "tau": 0.25}


@pytest.mark.parametrize(
    "text",
    ["pick #2", "go to: door", "#2", "*.xml", "&a b", "!go", "- a", "? a", "| a", "@a", "%a", "---", "a: [b"],
)
def test_text_on_the_command_line_is_taken_whole(text):
    assert request.combine({}, [f"env_kwargs.task={text}"], None)[0].env_args == {"task": text}


@pytest.mark.parametrize("text", ["[a] #2", '"a" #2', '"go to": door', "'tis"])
def test_text_that_only_begins_as_yaml_is_refused(capsys, text):
    assert "put it in quotes" in refusal(capsys, "train", NEVER, "--env-arg", f"task={text}")


def test_text_is_taken_for_the_number_the_boolean_or_the_choice_that_it_spells():
    Path("file.yaml").write_text(
        'algo: DQN\nsteps: "16"\nprioritized: yes\nnormalize: off\nbuffer_size: 1_000\ngamma: "0.5"\n'
        "learning_starts: 1_0\npolicy_kwargs: {net_arch: ['4'], normalize_images: no}\n"
        "replay_buffer_kwargs: {n_steps: '2'}\nenv_args: {is_slippery: no, max_episode_steps: '1'}"
    )
    words = "--config", "file.yaml", "--checkpoint-every", "1e3", "--backend", "SB3", "--out", "run"
    assert command("train", "FrozenLake-v1", *words) == 0
    settings, chosen, buffer = (
        record("run")["settings"],
        record("run")["hyperparameters"],
        saved_buffer("run"),
    )
    assert (settings["algo"], settings["checkpoint_every"], settings.get("normalize")) == ("dqn", 1000, None)
    assert (buffer.size(), buffer.buffer_size, buffer.prioritized, buffer.n_steps) == (16, 1000, True, 2)
    assert (chosen["gamma"], chosen["learning_starts"]) == (0.5, 10)
    assert chosen["policy_kwargs"] == {"net_arch": [4], "normalize_images": False}
    # From the corner, on ice that is not slippery: left, down, right and up.
    reached = np.array([0, 4, 1, 0])[buffer.actions[:16].ravel()]
    assert np.ravel(buffer.next_observations[:16]).tolist() == reached.tolist()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    (home / "file.yaml").write_text("buffer_directory: ~/first")
    assert command("train", "CartPole-v1", "--config=~/file.yaml", *SHORT[:-2], "--out=~/runs/a") == 0
    assert command("train", "--resume=~/runs/a", "--buffer-directory=~/second") == 0
    assert command("collect", "--model=~/runs/a", "--steps", 2, "--out=~/play") == 0
    assert command("compare", "~/runs/a") == 0
    assert replaybank.ResumeCallback("~/own").folder == home / "own"
    assert os.listdir() == ["home"] and {"first", "second", "runs", "play"} <= set(os.listdir(home))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_zoo_entry_is_taken_or_refused_for_its_python(algo):
    taken = 0
    for name, entry in yaml.safe_load((ZOO / f"{algo}.yml").read_text()).items():
        Path("zoo.yml").write_text(yaml.safe_dump({name: entry}))
        env_id = {"atari": "PongNoFrameskip-v4", "default": "CartPole-v1"}.get(name, name)
        try:
            settings, given = request.combine({"env_id": env_id, "algo": algo}, (), Path("zoo.yml"))
            given = arguments.checked(*request.resolve_n_steps(settings, algo, given))
        except ValueError as error:
            assert "needs Python" in str(error) and any(key in str(error) for key in entry), name
        else:
            assert (settings.steps, given["policy"]) == (entry["n_timesteps"], entry["policy"])
            taken += 1
    assert taken >= 4


def test_the_zoos_own_files_train():
    assert command("train", "CartPole-v1", "--algo", "qrdqn", "--config", ZOO / "qrdqn.yml", *SHORT) == 0
    assert record("run")["hyperparameters"]["policy_kwargs"] == {"net_arch": [256, 256], "n_quantiles": 10}
    assert command("train", "PongNoFrameskip-v4", "--config", ZOO / "dqn.yml", *SHORT[:-1], "pong") == 0
    assert (record("pong")["settings"]["backend"], saved_buffer("pong").buffer_size) == ("ale", 100_000)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", GOALS])
def test_a_saved_agent_normalizes_as_its_environment_did(env_id):
    settings = Settings(env_id, "ppo", steps=16, n_envs=2, seed=0, normalize={"clip_obs": 1.5})
    with training.start(settings, {}, Path("run")) as run:
        run.train()
        env = run.model.get_vec_normalize_env()
        env.training = False
        seen, raw, starts = env.reset(), env.get_original_obs(), np.ones(2, bool)
    PPO.load("run/model.zip").save("again.zip")
    for agent in (
        from_run(run.folder),
        from_run(run.folder, run.folder.model),
        from_file(Path("again.zip")),
        SavedPolicy.of(run.model),
    ):
        agent = pickle.loads(pickle.dumps(agent))  # as Ray sends it
        agent._policy.predict = lambda obs, *others: (obs, None)
        np.testing.assert_equal(agent.predict(raw, None, starts, True)[0], seen)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--set learning_rat=1e-4", "Did you mean learning_rate?"),
        ("--set n_epoch=2", "Did you mean n_epochs?"),
        ("--buffer-size 9 --set qqq=2", "no argument qqq. The names are"),
        ("--set n_epochs=0", "n_epochs must be from 1"),
        ("--algo dqn --policy stable_baselines3.sac:MlpPolicy", "must be a subclass of DQNPolicy"),
        ("--set bufer_size=9", "Did you mean buffer_size?"),
        ("--set policy_kwargs.net_ach=[8]", "Did you mean net_arch?"),
        ("--set net_arch=[8]", "Write policy_kwargs.net_arch"),
        ("--set policy_kwargs.net_arch=[8,0]", "policy_kwargs.net_arch must be from 1"),
        ("--set policy_kwargs.net_arch=8", "policy_kwargs.net_arch must be a list"),
        ("--set policy_kwargs.activation_fn=Relu", "Did you mean ReLU?"),
        ("--set policy_kwargs.activation_fn=os:getcwd", "must be a subclass of Module"),
        ("--set policy_kwargs.optimizer_kwargs.ep=1", "Did you mean eps?"),
        ("--set replay_buffer_kwargs.alpha=0.5", "no effect without --prioritized"),
        ("--prioritized --set replay_buffer_kwargs.alpha=2", "alpha must be from 0 to 1"),
        ("--set replay_buffer_kwargs.gamma=0.5", "Set gamma itself"),
        ("--set replay_buffer_kwargs.scaled_actions=false", "always scales"),
        ("--set batch_size=0", "batch_size must be from 1"),
        ("--set batch_size=1e12", "batch_size must be from 1"),
        ("--set batch_size=2.5", "batch_size must be a whole number"),
        ("--set batch_size=true", "batch_size must be a whole number"),
        ("--set learning_rate=fast", "learning_rate must be a number or a schedule"),
        ("--set learning_rate=.nan", "learning_rate must be a number"),
        ("--set learning_rate=lin_-1", "learning_rate must be above 0, not -1.0"),
        ("--set policy_kwargs.net_arch=[8,wide]", "net_arch must be a whole number, not 'wide'"),
        ('--algo ppo --set policy_kwargs.net_arch={"pi":[8],"vf":[0]}', "net_arch must be from 1"),
        ("--set policy_kwargs.activation_fn=3", "activation_fn must be the name of a class, not 3"),
        ("--set policy_kwargs.normalize_images=1", "must be true or false, not 1"),
        ("--set train_freq=[1,step,2]", "train_freq must be a whole number or a shorter list"),
        ("--set train_freq=[1]", "train_freq must be a whole number or a longer list"),
        ("--algo sac --set ent_coef=-1", "ent_coef must be 0 or more"),
        ("--algo td3 --set noise_type=pink", "'ornstein-uhlenbeck' or None, not 'pink'"),
        pytest.param(f"--set gradient_steps={10**400}", "gradient_steps must be smaller", id="huge"),
        ("--set gamma=1.5", "gamma must be from 0 to 1"),
        ("--set train_freq=[1,hour]", "step or episode"),
        ("--algo sac --set ent_coef=some", "a number or auto"),
        ("--set tensorboard_log=x", "cannot be set"),
        ("--set gamma", "needs NAME=VALUE"),
        ("--set gamma=[1", "not plain YAML"),
        ("--seed 1 --set seed=2", "disagree"),
        ("--policy CNNPolicy", "Did you mean CnnPolicy?"),
        ("--algo td3 --prioritized", "not td3"),
        ("--wrapper nowhere:Wrapper", "cannot be imported"),
        ("--wrapper gymnasium.wrappers:ClipRewards", "Did you mean ClipReward?"),
        ("--wrapper ClipReward", "MODULE:NAME"),
        ("--frame-stack 0", "--frame-stack must be from 1"),
        ("--eval-every 5 --eval-episodes 0", "nothing to score"),
        ("--config absent.yaml", "No such file"),
    ],
)
def test_a_bad_value_is_refused_before_any_environment_or_folder(capsys, words, message):
    assert message in refusal(capsys, "train", NEVER, *words.split())
    assert os.listdir() == []


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gamma: 0.5\ngamma: 0.6", "line 2, is not plain YAML: gamma is given twice"),
        ("policy_kwargs:\n\tnet_arch: [8]", "line 2"),
        ("gamma=0.5", "with a space after the colon"),
        ("gamma: 0.5 # für", "Save it as UTF-8"),
        ("gamma: !!python/object/apply:os.mkdir [made]", "not plain YAML"),
        ("policy_kwargs: dict(net_arch=__import__('os').mkdir('made'))", "policy_kwargs needs Python"),
        ("replay_buffer_class: __import__('os').mkdir('made')", "replay_buffer_class needs Python"),
        ("gamma: !!bool perhaps", "not plain YAML"),
        ("Other-v0: {gamma: 0.5}", "has no entry for"),
        ("gamma: &self [*self]", "contains itself"),
        pytest.param(LAUGHS, "too large", id="laughs"),
    ],
)
def test_a_bad_config_file(capsys, text, message):
    Path("file.yaml").write_bytes(text.encode("latin-1"))
    assert message in refusal(capsys, "train", NEVER, "--config", "file.yaml")
    assert os.listdir() == ["file.yaml"]


DEEP = 10_000


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        pytest.param("gamma", "{level: " * DEEP + "}" * DEEP, "nested too deeply", id="yaml"),
        pytest.param("policy_kwargs", "dict(a=" * DEEP + "1" + ")" * DEEP, "Write it as YAML", id="python"),
        pytest.param("wrappers", "f(" * DEEP + ")" * DEEP, "Write it as MODULE:NAME", id="class"),
        pytest.param("gamma", "x" * DEEP, "must be a number", id="text"),
        pytest.param("steps", str([1] * 999), "must be a whole number", id="long"),
    ],
)
def test_a_huge_value_gets_a_short_error(capsys, name, value, message):
    Path("file.yaml").write_text(f"{name}: {value}")
    for words in (("--config", "file.yaml"), ("--set", f"{name}={value}")):
        error = refusal(capsys, "train", NEVER, *words)
        assert message in error and len(error) < 350


def test_no_error_is_longer_than_a_screen(capsys):
    assert len(refusal(capsys, "train", NEVER, "--set", "a" * DEEP + "=1")) < 1600


def test_resume_refuses_a_changed_or_edited_value_by_name(capsys):
    assert command("train", COUNTER, "--prioritized", *SHORT) == 0
    for words, message in [
        ("--set gamma=0.5", "began with gamma 0.99"),
        ("--set replay_buffer_kwargs.alpha=0.3", "began without replay_buffer_kwargs.alpha"),
        ("--set n_steps=3", "began with --n-steps 1"),
        ("--policy CnnPolicy", "began with policy MlpPolicy"),
        ("--frame-stack 2", "began without --frame-stack"),
    ]:
        assert message in refusal(capsys, "train", "--resume", "run", *words.split())
    good = record("run")
    for part, edit, message in [
        ("hyperparameters", {"batch_size": 0}, "batch_size must be from 1"),
        ("hyperparameters", {"train_freq": 0}, "train_freq must be from 1"),
        ("hyperparameters", {"batchsize": 8}, "Did you mean batch_size?"),
        ("hyperparameters", {"buffer_size": 8}, "buffer_size belongs among the settings"),
        ("hyperparameters", {"replay_buffer_kwargs": {"alpha": 0.3}}, "alpha was 0.6, and is now 0.3"),
        ("settings", {"step": 8}, "Did you mean steps?"),
        ("settings", {"steps": True}, "--steps must be a whole number"),
    ]:
        Path("run/run.json").write_text(json.dumps(good | {part: good[part] | edit}))
        assert message in refusal(capsys, "train", "--resume", "run", "--steps", 30)


@pytest.mark.parametrize(
    "words", [f"{COUNTER} --env-arg reward=.nan", "Pendulum-v1 --set learning_rate=1e30"]
)
def test_a_run_that_diverges_fails(capsys, words):
    assert command("train", *words.split(), *SHORT) == 1
    assert "diverged" in capsys.readouterr().err and not Path("run/model.zip").exists()


def test_a_run_that_ends_within_its_warm_up_says_so(capsys):
    assert command("train", COUNTER, *sets("learning_starts=99"), *SHORT) == 0
    assert "nothing will be learned" in capsys.readouterr().err
