"""Streamlines in MRtrix's .tck, TrackVis's .trk and .trx."""
