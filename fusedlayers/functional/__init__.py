"""Each stand-alone op as both adapters offer it: argument checks, the kernels, and the portable formula."""
