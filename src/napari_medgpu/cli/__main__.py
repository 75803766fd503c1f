from napari_medgpu.cli import main

main()
