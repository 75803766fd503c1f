"""Stand-ins for FSL's programs."""
