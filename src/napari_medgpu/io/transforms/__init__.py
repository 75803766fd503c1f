"""Transform files: ITK's and ANTs's, FSL's and FreeSurfer's."""
