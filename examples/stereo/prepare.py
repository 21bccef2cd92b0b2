"""Save the seeded network as a whole pickled module, and scikit-image's stereo pair beside it."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from model import Stereo
from PIL import Image
from skimage import data

folder = Path(__file__).with_name("weights")
folder.mkdir(exist_ok=True)
torch.manual_seed(0)
args = Namespace(max_disp=416, valid_iters=32, cv_group=8, normalize=True, mixed_precision=True)
torch.save(Stereo(args), folder / "stereo.pth")
left, right, disparities = data.stereo_motorcycle()
Image.fromarray(left).save(folder / "left.png")
Image.fromarray(right).save(folder / "right.png")
np.save(folder / "disparities.npy", disparities)
