"""Reading a LeRobot v3 directory with pyarrow and PyAV. LeRobot's own reader pins older PyTorch and NumPy releases."""

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow.parquet as pq
from gymnasium import spaces
from PIL import Image

from sb3_caif.data.episodes import CHUNK_SIZE, Recording

MAJOR_VERSION = 3
ACTION = "action"
REWARD = "next.reward"


class LeRobotDirectory:
    """The features whose names begin with "observation" are the observation. A row's action follows its observation."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.info = json.loads((directory / "meta/info.json").read_bytes())
        version = str(self.info.get("codebase_version"))
        if not version.startswith(f"v{MAJOR_VERSION}."):
            raise ValueError(
                f"{directory} has codebase_version {version}, and this release reads LeRobot v{MAJOR_VERSION}. "
                "Convert an older dataset with LeRobot's script, or upgrade sb3_caif for a newer one."
            )
        features = self.info["features"]
        self.features = {
            key: one for key, one in features.items() if key.startswith("observation") and one["dtype"] != "string"
        }
        if ACTION not in features or not self.features:
            raise ValueError(f"{directory} needs the features 'action' and 'observation.*', and has {list(features)}.")
        tables = [pq.read_table(file) for file in sorted(directory.glob("meta/episodes/*/*.parquet"))]
        columns = [
            table.select([name for name in table.column_names if not name.startswith("stats/")]) for table in tables
        ]
        self.episodes = [row for table in columns for row in table.to_pylist()]
        self._table: tuple[Path | None, Any] = (None, None)

    def get_observation_space(self) -> spaces.Dict:
        """Images are uint8 and channel-last, as they are decoded."""
        parts: dict[str, spaces.Space] = {}
        for key, feature in self.features.items():
            shape = tuple(feature["shape"])
            if feature["dtype"] in ("video", "image"):
                parts[key] = spaces.Box(0, 255, (*(shape[1:] if shape[0] <= 4 else shape[:2]), 3), np.uint8)
            else:
                parts[key] = spaces.Box(-np.inf, np.inf, shape, np.promote_types(feature["dtype"], np.float32).type)
        return spaces.Dict(parts)

    def iterate_actions(self) -> Iterator[np.ndarray]:
        """The actions of each data file."""
        for file in sorted(self.directory.glob("data/*/*.parquet")):
            yield np.array(pq.read_table(file, columns=[ACTION])[ACTION].to_pylist()).reshape(
                -1, *self.info["features"][ACTION]["shape"]
            )

    def __iter__(self) -> Iterator[Recording]:
        for episode in self.episodes:
            rows = self._read_rows(episode)
            rewards = np.ravel(rows[REWARD].to_pylist())[:-1] if REWARD in rows.column_names else None
            yield Recording(self._iterate_chunks(episode, rows), np.array(rows[ACTION].to_pylist())[:-1], None, rewards)

    def _read_rows(self, episode: dict[str, Any]) -> Any:
        indices = {name: episode[f"data/{name}"] for name in ("chunk_index", "file_index")}
        if (path := self.directory / self.info["data_path"].format(**indices)) != self._table[0]:
            self._table = path, pq.read_table(path)
        rows = self._table[1].filter(self._table[1]["episode_index"].to_numpy() == episode["episode_index"])
        if len(rows) != episode["length"]:
            raise ValueError(f"its 'length' is {episode['length']}, and {path} holds {len(rows)} of its rows.")
        return rows

    def _iterate_chunks(self, episode: dict[str, Any], rows: Any) -> Iterator[dict[str, np.ndarray]]:
        columns = [self._iterate_values(key, episode, rows) for key in self.features]
        for chunk in itertools.batched(zip(*columns, strict=True), CHUNK_SIZE):
            yield dict(zip(self.features, map(np.stack, zip(*chunk, strict=True)), strict=True))

    def _iterate_values(self, key: str, episode: dict[str, Any], rows: Any) -> Iterator[np.ndarray]:
        match self.features[key]["dtype"]:
            case "video":
                return self._decode_video(key, episode, rows["timestamp"].to_numpy())
            case "image":
                return (np.asarray(Image.open(io.BytesIO(cell.as_py()["bytes"])).convert("RGB")) for cell in rows[key])
        return iter(np.array(rows[key].to_pylist()).reshape(-1, *self.features[key]["shape"]))

    def _decode_video(self, key: str, episode: dict[str, Any], timestamps: np.ndarray) -> Iterator[np.ndarray]:
        indices = {name: episode[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
        path = self.directory / self.info["video_path"].format(video_key=key, **indices)
        if not path.is_file():
            raise ValueError(f"the video of '{key}' is missing: {path}")
        times, tolerance = episode[f"videos/{key}/from_timestamp"] + timestamps.astype(float), 0.5 / self.info["fps"]
        try:
            with av.open(str(path)) as container:
                container.seek(int(max(0, times[0] - tolerance) * av.time_base))  # to the key frame before
                frames = container.decode(video=0)
                for time in times:
                    frame = next((one for one in frames if one.time > time - tolerance), None)
                    if frame is None or frame.time > time + tolerance:
                        raise ValueError(f"the video of '{key}' has no frame at {time:.3f} s: {path}")
                    yield frame.to_ndarray(format="rgb24")
        except av.FFmpegError as error:
            raise ValueError(f"the video of '{key}' cannot be decoded: {error}") from error
