name: napari-medgpu
display_name: MedGPU
categories: [IO, Image Processing, Segmentation, Measurement]
contributions:
  commands:
    - id: napari-medgpu.read
      title: Open a medical scan
      python_name: napari_medgpu.plugin.contributions.reader:get_reader
    - id: napari-medgpu.write_image
      title: Save an image as NIfTI, MGZ, NRRD or MRtrix
      python_name: napari_medgpu.plugin.contributions.writers:write_image
    - id: napari-medgpu.write_labels
      title: Save labels as NIfTI, MGZ, NRRD or MRtrix
      python_name: napari_medgpu.plugin.contributions.writers:write_labels
    - id: napari-medgpu.write_lines
      title: Save streamlines as TCK, TRK or TRX
      python_name: napari_medgpu.plugin.contributions.writers:write_lines
    - id: napari-medgpu.write_folder
      title: Save layers as a folder of NIfTI files
      python_name: napari_medgpu.plugin.contributions.writers:write_folder
    - id: napari-medgpu.sample_heart
      title: Noisy beating heart
      python_name: napari_medgpu.plugin.contributions.sample_data:heart
    - id: napari-medgpu.sample_task
      title: Task fMRI run
      python_name: napari_medgpu.plugin.contributions.sample_data:task
    - id: napari-medgpu.sample_group
      title: Group study
      python_name: napari_medgpu.plugin.contributions.sample_data:group
    - id: napari-medgpu.sample_study
      title: Raw BIDS study
      python_name: napari_medgpu.plugin.contributions.sample_data:study
    - id: napari-medgpu.sample_diffusion
      title: Multi-shell diffusion scan
      python_name: napari_medgpu.plugin.contributions.sample_data:diffusion
    - id: napari-medgpu.sample_bundles
      title: Crossing bundles to track
      python_name: napari_medgpu.plugin.contributions.sample_data:bundles
    - id: napari-medgpu.sample_brain
      title: Brain to cluster
      python_name: napari_medgpu.plugin.contributions.sample_data:brain
    - id: napari-medgpu.denoise_panel
      title: Denoise
      python_name: napari_medgpu.plugin.panels:DenoisePanel
    - id: napari-medgpu.study_panel
      title: Study
      python_name: napari_medgpu.plugin.panels:StudyPanel
    - id: napari-medgpu.preprocess_panel
      title: Preprocess fMRI
      python_name: napari_medgpu.plugin.panels:PreprocessPanel
    - id: napari-medgpu.subject_panel
      title: Subject test
      python_name: napari_medgpu.plugin.panels:SubjectPanel
    - id: napari-medgpu.group_panel
      title: Group test
      python_name: napari_medgpu.plugin.panels:GroupPanel
    - id: napari-medgpu.diffusion_panel
      title: Diffusion fit
      python_name: napari_medgpu.plugin.panels:DiffusionPanel
    - id: napari-medgpu.cluster_panel
      title: Cluster
      python_name: napari_medgpu.plugin.panels:ClusterPanel
    - id: napari-medgpu.realtime_panel
      title: Real-time fMRI
      python_name: napari_medgpu.plugin.panels:RealTimePanel
    - id: napari-medgpu.light_panel
      title: Activity as light
      python_name: napari_medgpu.plugin.panels:LightPanel
    - id: napari-medgpu.viewer_panel
      title: Viewer
      python_name: napari_medgpu.plugin.panels:ViewerPanel
    - id: napari-medgpu.register_panel
      title: Register
      python_name: napari_medgpu.plugin.panels:RegisterPanel
    - id: napari-medgpu.apply_panel
      title: Apply a transform
      python_name: napari_medgpu.plugin.panels:ApplyPanel
    - id: napari-medgpu.unwarp_panel
      title: Correct distortion
      python_name: napari_medgpu.plugin.panels:UnwarpPanel
    - id: napari-medgpu.follow_panel
      title: Follow labels
      python_name: napari_medgpu.plugin.panels:FollowPanel
    - id: napari-medgpu.jacobian_panel
      title: Jacobian
      python_name: napari_medgpu.plugin.panels:JacobianPanel
    - id: napari-medgpu.brain_mask_panel
      title: Brain mask
      python_name: napari_medgpu.plugin.panels:BrainMaskPanel
    - id: napari-medgpu.bias_panel
      title: Correct bias
      python_name: napari_medgpu.plugin.panels:BiasPanel

    - id: napari-medgpu.regions_panel
      title: Regions
      python_name: napari_medgpu.plugin.panels:RegionsPanel
    - id: napari-medgpu.dwi_preprocess_panel
      title: Preprocess diffusion
      python_name: napari_medgpu.plugin.panels:DwiPreprocessPanel
    - id: napari-medgpu.deconvolve_panel
      title: Deconvolve
      python_name: napari_medgpu.plugin.panels:DeconvolvePanel
    - id: napari-medgpu.track_panel
      title: Track fibres
      python_name: napari_medgpu.plugin.panels:TrackPanel
    - id: napari-medgpu.bundle_panel
      title: Bundle mean
      python_name: napari_medgpu.plugin.panels:BundlePanel
    - id: napari-medgpu.profile_panel
      title: Bundle profile
      python_name: napari_medgpu.plugin.panels:ProfilePanel
    - id: napari-medgpu.connectome_panel
      title: Connectome
      python_name: napari_medgpu.plugin.panels:ConnectomePanel
  readers:
    - command: napari-medgpu.read
      accepts_directories: true
      # Scanners number their DICOM files and give them no suffix. A bare "*" would claim every other plugin's files.
      filename_patterns:
        [
          "*.nii", "*.nii.gz", "*.hdr", "*.img", "*.hdr.gz", "*.img.gz", "*.mgh", "*.mgz", "*.mnc", "*.mnc.gz",
          "*.par", "*.rec", "*.head", "*.brik", "*.brik.gz", "*.brik.bz2", "*.nrrd", "*.nhdr", "*.mha", "*.mhd",
          "*.mif", "*.mif.gz", "*.v", "*.tck", "*.trk", "*.trx",
          "*.dcm", "*.dicom", "*.ima", "*[0-9][0-9]", "*DICOMDIR", "*result.json",
        ]

  writers:
    - command: napari-medgpu.write_image
      display_name: NIfTI, MGZ, NRRD or MRtrix
      layer_types: [image]
      filename_extensions: [.nii.gz, .nii, .mgz, .nrrd, .mif, .mif.gz]
    - command: napari-medgpu.write_labels
      display_name: NIfTI, MGZ, NRRD or MRtrix
      layer_types: [labels]
      filename_extensions: [.nii.gz, .nii, .mgz, .nrrd, .mif, .mif.gz]
    - command: napari-medgpu.write_folder
      display_name: folder of NIfTI files
      layer_types: ["image*", "labels*", "vectors*"]
    - command: napari-medgpu.write_lines
      display_name: streamlines
      layer_types: [vectors]
      filename_extensions: [.tck, .trk, .trx]

  sample_data:
    - { key: heart, display_name: Noisy beating heart (4D), command: napari-medgpu.sample_heart }
    - { key: task, display_name: Task fMRI run, command: napari-medgpu.sample_task }
    - { key: group, display_name: Group study, command: napari-medgpu.sample_group }
    - { key: study, display_name: Raw BIDS study, command: napari-medgpu.sample_study }
    - { key: diffusion, display_name: Multi-shell diffusion scan, command: napari-medgpu.sample_diffusion }
    - { key: bundles, display_name: Crossing bundles to track, command: napari-medgpu.sample_bundles }
    - { key: brain, display_name: Brain to cluster, command: napari-medgpu.sample_brain }

  widgets:
    - { display_name: Viewer, command: napari-medgpu.viewer_panel }
    - { display_name: Denoise, command: napari-medgpu.denoise_panel }
    - { display_name: Study, command: napari-medgpu.study_panel }
    - { display_name: Preprocess fMRI, command: napari-medgpu.preprocess_panel }
    - { display_name: Subject test, command: napari-medgpu.subject_panel }
    - { display_name: Group test, command: napari-medgpu.group_panel }
    - { display_name: Regions, command: napari-medgpu.regions_panel }
    - { display_name: Preprocess diffusion, command: napari-medgpu.dwi_preprocess_panel }
    - { display_name: Diffusion fit, command: napari-medgpu.diffusion_panel }
    - { display_name: Deconvolve, command: napari-medgpu.deconvolve_panel }
    - { display_name: Track fibres, command: napari-medgpu.track_panel }
    - { display_name: Bundle mean, command: napari-medgpu.bundle_panel }
    - { display_name: Bundle profile, command: napari-medgpu.profile_panel }
    - { display_name: Connectome, command: napari-medgpu.connectome_panel }
    - { display_name: Cluster, command: napari-medgpu.cluster_panel }
    - { display_name: Real-time fMRI, command: napari-medgpu.realtime_panel }
    - { display_name: Activity as light, command: napari-medgpu.light_panel }
    - { display_name: Register, command: napari-medgpu.register_panel }
    - { display_name: Apply a transform, command: napari-medgpu.apply_panel }
    - { display_name: Correct distortion, command: napari-medgpu.unwarp_panel }
    - { display_name: Follow labels, command: napari-medgpu.follow_panel }
    - { display_name: Jacobian, command: napari-medgpu.jacobian_panel }
    - { display_name: Brain mask, command: napari-medgpu.brain_mask_panel }
    - { display_name: Correct bias, command: napari-medgpu.bias_panel }

  menus:
    napari/layers/filter:
      - command: napari-medgpu.denoise_panel
      - command: napari-medgpu.bias_panel
    napari/layers/register:
      - command: napari-medgpu.preprocess_panel
      - command: napari-medgpu.dwi_preprocess_panel
      - command: napari-medgpu.register_panel
      - command: napari-medgpu.apply_panel
      - command: napari-medgpu.unwarp_panel
      - command: napari-medgpu.follow_panel
    napari/layers/measure:
      - command: napari-medgpu.realtime_panel
      - command: napari-medgpu.study_panel
      - command: napari-medgpu.subject_panel
      - command: napari-medgpu.group_panel
      - command: napari-medgpu.regions_panel
      - command: napari-medgpu.diffusion_panel
      - command: napari-medgpu.deconvolve_panel
      - command: napari-medgpu.track_panel
      - command: napari-medgpu.bundle_panel
      - command: napari-medgpu.profile_panel
      - command: napari-medgpu.connectome_panel
      - command: napari-medgpu.jacobian_panel
    napari/layers/segment:
      - command: napari-medgpu.cluster_panel
      - command: napari-medgpu.brain_mask_panel
    napari/layers/visualize:
      - command: napari-medgpu.viewer_panel
      - command: napari-medgpu.light_panel
