"""numba kernels. They check no bounds, so only `leafkit.features` calls them."""
