"""The one table of the preparers and learners that a recipe can name."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Part:
    """Where a class is (it is imported on first use), and what planning must know of it.

    sentence: how the methods paragraph tells of it. options: fixed constructor arguments.
    quick: further arguments under permutation. reported: fitted attributes for the report.
    takes_gaps: missing values are filled or understood. needs_controls: on every scanner.
    uses_controls: where there are any. uses_covariates: age, sex and head size.
    takes_voxels: rotating a block's columns changes nothing, as `spans.Span` needs, and any `coef_`
    weighs the columns as they were given. by_column: rescaling a column changes nothing.
    pairwise: its weights are for pairs of classes.
    """

    home: str
    sentence: str
    options: dict[str, Any] = field(default_factory=dict)
    quick: dict[str, Any] = field(default_factory=dict)
    reported: tuple[str, ...] = ()
    takes_gaps: bool = False
    needs_controls: bool = False
    uses_controls: bool = False
    uses_covariates: bool = False
    takes_voxels: bool = False
    by_column: bool = False
    pairwise: bool = False

    def load(self) -> Any:
        return resolve_name(f"bids_app.{self.home}")

    @property
    def is_learner(self) -> bool:
        return self.home.startswith("learning.")


PARTS = {
    "patients": Part(
        "evaluation.normalisation:Normalisation",
        "Features were standardised to the training participants, and gaps took the training mean.",
        {"to": "patients"},
        takes_gaps=True,
        takes_voxels=True,
    ),
    "controls": Part(
        "evaluation.normalisation:Normalisation",
        "Features were standardised to the training controls on the same scanner, and gaps took "
        "the training mean.",
        {"to": "controls"},
        takes_gaps=True,
        needs_controls=True,
        uses_controls=True,
        takes_voxels=True,
    ),
    "adjusted": Part(
        "evaluation.correction:Correction",
        "Features were corrected for {nuisances}, as far as the training participants allowed.",
        uses_controls=True,
        uses_covariates=True,
        takes_voxels=True,
    ),
    "top_regions": Part(
        "evaluation.region_choice:RegionChoice",
        "Regions were ranked by their weights in a linear SVM on all of them, and the best kept.",
        reported=("chosen", "importance"),
        takes_voxels=True,
    ),
    "mkl": Part(
        "learning.multiple_kernel:MultipleKernelSVC",
        "An SVM combined one linear kernel a region, with C and the kernel weights chosen by an "
        "inner grid search.",
        pairwise=True,
        takes_voxels=True,
    ),
    "svm": Part(
        "learning.multiple_kernel:MultipleKernelSVC",
        "A linear SVM was trained, with C chosen by an inner search on accuracy.",
        {"groups": None},
        pairwise=True,
        takes_voxels=True,
    ),
    "logistic": Part(
        "learning.logistic:TunedLogistic",
        "Ridge logistic regression weighted the classes equally, with its penalty chosen by an "
        "inner search on balanced accuracy.",
        takes_voxels=True,
    ),
    "linear_svm": Part(
        "learning.svm:TunedSVC",
        "A linear SVM weighted the classes equally, with C chosen by an inner search on balanced "
        "accuracy.",
        {"kernel": "linear"},
        pairwise=True,
        takes_voxels=True,
    ),
    "rbf_svm": Part(
        "learning.svm:TunedSVC",
        "An SVM with a radial kernel weighted the classes equally, with C and the kernel's width "
        "chosen by an inner search on balanced accuracy.",
        {"kernel": "rbf"},
        takes_voxels=True,
    ),
    "forest": Part(
        "learning.forest:TunedForest",
        "A random forest weighted the classes equally, with its settings chosen by an inner search "
        "on balanced accuracy.",
        by_column=True,
    ),
    "gp": Part(
        "learning.gaussian_process:MultinomialGP",
        "A multinomial Gaussian process with a linear kernel was sampled by Hamiltonian Monte "
        "Carlo (permutations used its Laplace approximation).",
        quick={"method": "laplace"},
        reported=("r_hat", "effective_samples"),
        takes_voxels=True,
    ),
    "multimodal": Part(
        "learning.multimodal:MultimodalClassifier",
        "One model learned how much each modality and region counts, from whichever of them each "
        "person had. Its probabilities and class-conditional conformal sets were calibrated on "
        "out-of-fold scores.",
        reported=("block_weights",),
        takes_gaps=True,
        takes_voxels=True,
    ),
}
