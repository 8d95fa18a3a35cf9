# The Python libraries whose files ./dev interop reads and writes.
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch-cpu=2.10.0
  - transformers=5.9.0
  - peft=0.18.1
  - timm=1.0.27
  - pytest=9.*
