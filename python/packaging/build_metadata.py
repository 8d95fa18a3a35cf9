"""The package's version, and its dependency on the one PyTorch that it is built for."""

import os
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
        # pip refuses an sdist whose wheel has another version, so only `./dev wheel` asks for this.
        if torch and os.environ.get("LOCKSTEP_NAMES_TORCH") == "1":
            build = f"cu{torch.cuda.partition('.')[0]}" if torch.cuda else "cpu"
            version += f"+torch{torch.release}.{build}"
        return {
            "version": version,
            "dependencies": [
                needed,
                "cloudpickle>=3",
                "numpy>=1.23",
                "psutil",
                "tqdm",
                "typeguard>=4.4",
            ],
        }

    def dynamic_wheel(self, settings: object) -> dict[str, bool]:
        return {"dependencies": True}
