source: model.py:IAT
args: {type: lol}
inputs: input:batch,3,height=16..256..,width=16..256..
output_names: [mul, add, enhanced]
judge_as: {enhanced: image}
opset: 17
verify_at:
  - {height: 256, width: 256}
  - {height: 512, width: 512}
  - {height: 768, width: 1024}
  - {batch: 3}
out: iat.truecast
jobs:
  exposure: {checkpoint: weights/best_Epoch_exposure.pth, args: {type: exp}}
  lol_v1: {checkpoint: weights/best_Epoch_lol_v1.pth}
  lol_v2: {checkpoint: weights/best_Epoch_lol.pth}
