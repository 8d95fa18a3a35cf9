"""The package's version, and its dependency on the one PyTorch that it is built for."""

import re
from pathlib import Path

from target_torch import find_torch


class Provider:
    is_sdist = False

    def build_state(self, state: str) -> None:
        self.is_sdist = state == "sdist"

    def dynamic_metadata(self, settings: object, project: object) -> dict[str, object]:
        [version] = re.findall(
            r"project\(lockstep VERSION (\S+)", Path("CMakeLists.txt").read_text()
        )
        torch = None if self.is_sdist else find_torch()
        needed = f"torch=={torch.release}" if torch else "torch>=2.10"
        return {
            "version": version,
            "dependencies": [needed, "numpy>=1.23", "tqdm", "typeguard>=4.4"],
        }

    def dynamic_wheel(self, settings: object) -> dict[str, bool]:
        return {"dependencies": True}
