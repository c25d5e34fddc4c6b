# conda-forge has a build of torch without CUDA, which keeps the image small.
name: amp-nb
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.8
  - torchvision
  - ipywidgets
  - jupyterlab
  - matplotlib-base
  - pandas
  - scikit-learn
  - pip
