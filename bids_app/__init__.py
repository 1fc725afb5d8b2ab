"""parkdx: tell Parkinson's disease, MSA and PSP apart from PET, SPECT and MRI."""

__version__ = "0.2.0"
