// What basins.cu hands to tfce.cu for each voxel.
struct alignas(8) Entry { int basin, other; };
