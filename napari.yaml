name: napari-medgpu
