"""Small data sets, laid out as each format's own code writes them. Every value tells its episode and step."""

import gzip
import json

import h5py
import numpy as np
import zarr

LENGTHS = [3, 5, 1, 4, 2, 6, 3, 2, 4, 5, 7, 3]  # over ten, so that the order of names matters


def states(episode, count, width=2):
    return (100 * episode + np.arange(count)[:, None] + np.arange(width) / 8).astype(np.float32)


def images(episode, count):
    frames = np.zeros((count, 12, 12, 3), np.uint8)
    frames[:, episode, :, 0] = np.arange(count)[:, None] + 1
    return frames


def actions(episode, count):
    return -states(episode, count, 3) - 1


def rewards(episode, count):
    return episode + np.arange(count) / 4


def joined(make, extra=0):
    return np.concatenate([make(episode, steps + extra) for episode, steps in enumerate(LENGTHS)])


def last_rows(extra=0):
    return joined(lambda _, count: np.arange(count) == count - 1, extra)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def write_zarr(path, arrays, chunk=4, version=2):
    """Uncompressed, by the specification, so that it is the same under every release of zarr."""
    if version == 3:
        for name, array in arrays.items():
            zarr.create_array(str(path), name=name, data=array, chunks=(chunk, *array.shape[1:]))
        return path
    for group in ("", "data", "meta"):
        (path / group).mkdir(exist_ok=True)
        (path / group / ".zgroup").write_text('{"zarr_format": 2}')
    for name, array in arrays.items():
        (path / name).mkdir()
        chunks = [chunk, *array.shape[1:]]
        described = {"zarr_format": 2, "shape": array.shape, "chunks": chunks, "dtype": array.dtype.str}
        described |= {"compressor": None, "filters": None, "fill_value": 0, "order": "C"}
        (path / name / ".zarray").write_text(json.dumps(described))
        for index, start in enumerate(range(0, len(array), chunk)):
            block = np.zeros(chunks, array.dtype)
            block[: len(array) - start] = array[start : start + chunk]
            (path / name / (str(index) + ".0" * (array.ndim - 1))).write_bytes(block.tobytes())
    return path


def robomimic(path, has_next_obs=True):
    with h5py.File(path, "w") as file:
        for episode, steps in enumerate(LENGTHS):
            demo = file.create_group(f"data/demo_{episode}")
            demo["actions"] = actions(episode, steps)
            demo["states"] = states(episode, steps, 5)
            demo["rewards"] = rewards(episode, steps)
            demo["dones"] = (np.arange(steps) >= 3).astype(np.int64)
            for key, make in (("camera_image", images), ("eef_pos", states)):
                demo.create_dataset(f"obs/{key}", data=make(episode, steps + 1)[:-1], compression="gzip")
                if has_next_obs:
                    demo[f"next_obs/{key}"] = make(episode, steps + 1)[1:]
            demo.attrs["num_samples"] = steps
            demo.attrs["model_file"] = "<mujoco/>"
        file["data"].attrs["env_args"] = '{"env_name": "Lift"}'
        file["mask/valid"] = np.array(["demo_1", "demo_10"], "S")
    return path


def maniskill(path, has_obs=True):
    with h5py.File(path, "w") as file:
        for episode, steps in enumerate(LENGTHS):
            trajectory = file.create_group(f"traj_{episode}", track_order=True)
            trajectory.create_group("obs")
            if has_obs:
                trajectory["obs/agent/qpos"] = states(episode, steps + 1)
                trajectory["obs/sensor_data/base/rgb"] = images(episode, steps + 1)
                trajectory.create_group("obs/extra")
            trajectory["actions"] = actions(episode, steps)
            trajectory["terminated"] = trajectory["success"] = np.arange(steps) == 2
            trajectory["truncated"] = np.arange(steps) >= 4
            trajectory["env_states/actors/cube"] = states(episode, steps + 1, 13)
            trajectory["rewards"] = rewards(episode, steps).astype(np.float32)
    described = [{"episode_id": episode, "episode_seed": 7 * episode} for episode in range(len(LENGTHS))]
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "Pick"}, "episodes": described}))
    return path


def pusht_arrays():
    return {
        "data/img": joined(images).astype(np.float32),
        "data/state": joined(states),
        "data/action": joined(actions),
        "meta/episode_ends": np.cumsum(LENGTHS),
    }


def d4rl_arrays():
    """Odd episodes terminate, and even ones time out. The last has no flag."""
    is_odd = joined(lambda episode, count: np.full(count, episode % 2 == 1))
    is_last = last_rows()
    is_last[-1] = False
    return {
        "observations": joined(states),
        "next_observations": joined(states) + 1,
        "actions": joined(actions),
        "rewards": joined(rewards),
        "terminals": is_last & is_odd,
        "timeouts": is_last & ~is_odd,
        "infos/qpos": joined(states) * 2,
    }


def ogbench_arrays():
    arrays = {"observations": joined(images, 1), "actions": joined(actions, 1), "qpos": joined(states, 1)}
    return arrays | {"terminals": last_rows(1)}


def episode_folder(folder, is_dreamer=False):
    folder.mkdir()
    for episode, steps in enumerate(LENGTHS):
        arrays = {"action": np.concatenate([np.zeros((1, 3), np.float32), actions(episode, steps)])}
        reward = np.float32([0, *rewards(episode, steps)])
        is_last = np.arange(steps + 1) == steps
        is_terminal = is_last & (episode % 2 == 1)
        if is_dreamer:
            arrays |= {"image": images(episode, steps + 1), "reward": reward, "is_first": is_last[::-1]}
            arrays |= {"is_last": is_last, "is_terminal": is_terminal}
        else:
            arrays |= {"observation": images(episode, steps + 1), "reward": reward[:, None]}
            arrays |= {"discount": np.float32(~is_terminal)[:, None], "physics": states(episode, steps + 1)}
        np.savez_compressed(folder / f"20220101T000000_{episode}_{steps}.npz", **arrays)
    return folder


class Dopamine:
    """Its ring and its checkpoints. `played` has each step as the agent saw it, after its row number."""

    def __init__(self, capacity, shape=(6, 6)):
        kinds = {"observation": (shape, np.uint8), "action": ((), np.int32), "reward": ((), np.float32)}
        kinds["terminal"] = (), np.uint8
        # It starts from np.empty.
        self.store = {name: np.full((capacity, *each), 77, dtype) for name, (each, dtype) in kinds.items()}
        self.count = 0
        self.played = []
        self.stack = None

    def _row(self, *values):
        for array, value in zip(self.store.values(), values, strict=True):
            array[self.count % len(array)] = value
        self.count += 1

    def add(self, frame, action, reward, terminal, episode_end=False):
        if self.stack is None:
            self.stack = np.zeros((*frame.shape, 4), np.uint8)
            for _ in range(3):
                self._row(0, 0, 0, 0)
        self.stack = np.concatenate([self.stack[..., 1:], frame[..., None]], -1)
        self.played.append((self.count, self.stack, action, reward, terminal))
        self._row(frame, action, reward, terminal)
        if terminal or episode_end:
            self.stack = None

    def save(self, folder, number):
        arrays = {f"$store$_{name}": array for name, array in self.store.items()}
        for name, array in (arrays | {"add_count": np.array(self.count)}).items():
            with gzip.open(folder / f"{name}_ckpt.{number}.gz", "wb") as file:
                np.save(file, array, allow_pickle=False)
