// Each field, where NVIDIA's header puts it, must be the attribute of that meaning.
static void properties() {
	struct { cudaDeviceProp p; char after[64]; } guarded;
	memset(&guarded, 0x55, sizeof guarded);
	cudaDeviceProp &p = guarded.p;
	SHOW(cudaGetDeviceProperties(&p, -1));
	SHOW(cudaGetDeviceProperties(&p, 0));
	SHOW(guarded.after[0] == 0x55);
	size_t free, all;
	OK(cudaMemGetInfo(&free, &all));
	SHOW(p.totalGlobalMem == all && strnlen(p.name, sizeof p.name) > 3);

	int wrong = 0;
	auto check = [&](const char *name, long long field, cudaDeviceAttr attribute) {
		int value;
		OK(cudaDeviceGetAttribute(&value, attribute, 0));
		if (field != value) printf("%s is %lld, not %d\n", name, field, value), wrong++;
	};
#define IS(field, attribute) check(#field, p.field, cudaDevAttr##attribute);
#define IS2(field, prefix, a, b) IS(field[0], prefix##a) IS(field[1], prefix##b)
#define IS3(field, prefix, a, b, c) IS2(field, prefix, a, b) IS(field[2], prefix##c)
	IS(sharedMemPerBlock, MaxSharedMemoryPerBlock) IS(regsPerBlock, MaxRegistersPerBlock) IS(warpSize, WarpSize)
	IS(memPitch, MaxPitch) IS(maxThreadsPerBlock, MaxThreadsPerBlock) IS3(maxThreadsDim, MaxBlockDim, X, Y, Z)
	IS3(maxGridSize, MaxGridDim, X, Y, Z) IS(totalConstMem, TotalConstantMemory) IS(major, ComputeCapabilityMajor)
	IS(minor, ComputeCapabilityMinor) IS(textureAlignment, TextureAlignment) IS(texturePitchAlignment, TexturePitchAlignment)
	IS(multiProcessorCount, MultiProcessorCount) IS(integrated, Integrated) IS(canMapHostMemory, CanMapHostMemory)
	IS(maxTexture1D, MaxTexture1DWidth) IS(maxTexture1DMipmap, MaxTexture1DMipmappedWidth)
	IS2(maxTexture2D, MaxTexture2D, Width, Height) IS2(maxTexture2DMipmap, MaxTexture2DMipmapped, Width, Height)
	IS3(maxTexture2DLinear, MaxTexture2DLinear, Width, Height, Pitch) IS2(maxTexture2DGather, MaxTexture2DGather, Width, Height)
	IS3(maxTexture3D, MaxTexture3D, Width, Height, Depth) IS3(maxTexture3DAlt, MaxTexture3D, WidthAlt, HeightAlt, DepthAlt)
	IS(maxTextureCubemap, MaxTextureCubemapWidth) IS2(maxTexture1DLayered, MaxTexture1DLayered, Width, Layers)
	IS3(maxTexture2DLayered, MaxTexture2DLayered, Width, Height, Layers) IS2(maxTextureCubemapLayered, MaxTextureCubemapLayered, Width, Layers)
	IS(maxSurface1D, MaxSurface1DWidth) IS2(maxSurface2D, MaxSurface2D, Width, Height) IS3(maxSurface3D, MaxSurface3D, Width, Height, Depth)
	IS2(maxSurface1DLayered, MaxSurface1DLayered, Width, Layers) IS3(maxSurface2DLayered, MaxSurface2DLayered, Width, Height, Layers)
	IS(maxSurfaceCubemap, MaxSurfaceCubemapWidth) IS2(maxSurfaceCubemapLayered, MaxSurfaceCubemapLayered, Width, Layers)
	IS(surfaceAlignment, SurfaceAlignment) IS(concurrentKernels, ConcurrentKernels) IS(ECCEnabled, EccEnabled)
	IS(pciBusID, PciBusId) IS(pciDeviceID, PciDeviceId) IS(pciDomainID, PciDomainId) IS(tccDriver, TccDriver)
	IS(asyncEngineCount, AsyncEngineCount) IS(unifiedAddressing, UnifiedAddressing) IS(memoryBusWidth, GlobalMemoryBusWidth)
	IS(l2CacheSize, L2CacheSize) IS(persistingL2CacheMaxSize, MaxPersistingL2CacheSize)
	IS(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor) IS(streamPrioritiesSupported, StreamPrioritiesSupported)
	IS(globalL1CacheSupported, GlobalL1CacheSupported) IS(localL1CacheSupported, LocalL1CacheSupported)
	IS(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor) IS(regsPerMultiprocessor, MaxRegistersPerMultiprocessor)
	IS(managedMemory, ManagedMemory) IS(isMultiGpuBoard, IsMultiGpuBoard) IS(multiGpuBoardGroupID, MultiGpuBoardGroupID)
	IS(hostNativeAtomicSupported, HostNativeAtomicSupported) IS(pageableMemoryAccess, PageableMemoryAccess)
	IS(concurrentManagedAccess, ConcurrentManagedAccess) IS(computePreemptionSupported, ComputePreemptionSupported)
	IS(canUseHostPointerForRegisteredMem, CanUseHostPointerForRegisteredMem) IS(cooperativeLaunch, CooperativeLaunch)
	IS(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin) IS(pageableMemoryAccessUsesHostPageTables, PageableMemoryAccessUsesHostPageTables)
	IS(directManagedMemAccessFromHost, DirectManagedMemAccessFromHost) IS(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor)
	IS(accessPolicyMaxWindowSize, MaxAccessPolicyWindowSize) IS(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock)
	IS(hostRegisterSupported, HostRegisterSupported) IS(sparseCudaArraySupported, SparseCudaArraySupported)
	IS(hostRegisterReadOnlySupported, HostRegisterReadOnlySupported) IS(memoryPoolsSupported, MemoryPoolsSupported)
	IS(gpuDirectRDMASupported, GPUDirectRDMASupported) IS(ipcEventSupported, IpcEventSupport) IS(clusterLaunch, ClusterLaunch)
#if CUDART_VERSION < 13000
	IS(clockRate, ClockRate) IS(deviceOverlap, GpuOverlap) IS(kernelExecTimeoutEnabled, KernelExecTimeout) IS(computeMode, ComputeMode)
	IS(maxTexture1DLinear, MaxTexture1DLinearWidth) IS(memoryClockRate, MemoryClockRate)
	IS(singleToDoublePrecisionPerfRatio, SingleToDoublePrecisionPerfRatio)
#else
	IS(deviceNumaConfig, NumaConfig) IS(deviceNumaId, NumaId) IS(mpsEnabled, MpsEnabled) IS(hostNumaId, HostNumaId)
	check("gpuPciDeviceID", (int)p.gpuPciDeviceID, cudaDevAttrGpuPciDeviceId);
	check("gpuPciSubsystemID", (int)p.gpuPciSubsystemID, cudaDevAttrGpuPciSubsystemId);
#endif
	SHOW(wrong);
}
