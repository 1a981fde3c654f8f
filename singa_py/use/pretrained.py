"""A run's pretrained model, rebuilt from the run's copy of its small files."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from singa_py.hub import Repository, is_hub_name
from singa_py.job.building.description import Description
from singa_py.job.building.frozen import FrozenTensors
from singa_py.job.building.initial import Tensors
from singa_py.job.building.pretrained import KEPT_FILES, network_of, original_tensors
from singa_py.job.spec.schema import Job
from singa_py.nn.declarations import Declarations
from singa_py.pretrained.adaptation import Adaptation
from singa_py.run.files import SOURCES


class TrainedNetwork:
    def __init__(self, folder: Path, job: Job, description: Description) -> None:
        self._job, adaptation = job, msgspec.convert(description.pretrained, Adaptation)
        self.original = job.model.pretrained or adaptation.name
        """The folder, or the hub name with its commit."""
        kept = str(folder.absolute() / SOURCES / KEPT_FILES)
        self.repository = Repository(kept, f"The run in {folder} is damaged")
        known = {x: y for x, y in adaptation.digests.items() if not x.endswith(".safetensors")}
        if self.repository.digests != known:
            raise self.repository.error(
                "has changed. Copy the run again, or repeat its `singa-py train` command."
            )
        self.network = network_of(job, self.repository, adaptation, description.columns)
        self.job_with_kept_files = replace(job, model=replace(job.model, pretrained=kept))
        """This job reads its data without the original model."""

    def frozen_tensors(self, declared: Declarations) -> Tensors:
        """Under LoRA the run lacks these, so they come from the original model."""
        if not is_hub_name(self.original) and not Path(self.original).is_dir():
            raise self._job.origin.error(
                "model.pretrained",
                f"the run needs the frozen weights in {self.original}, which is no folder. "
                "Name its new place with --set model.pretrained=FOLDER.",
            )
        tensors = original_tensors(self._job, self.network.adaptation, declared)
        return FrozenTensors(self._job.seed, declared, tensors, None).tensors
