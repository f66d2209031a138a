/* The rest of NVIDIA's functions. They exist because programs bind them when they load, and look at no argument. */
#include "internal.h"

/* A function, and one that has a variant for the per-thread default stream: with a stream among its arguments, or not. */
#define F(name) cudaError_t cuda##name(void) { return FAIL(cudaErrorNotSupported, "a remote GPU does not support %s", WHAT); }
#define S(name) F(name) F(name##_ptsz)
#define D(name) F(name) F(name##_ptds)

#define WHAT "sharing with graphics and other interfaces"
F(DestroyExternalMemory) F(DestroyExternalSemaphore) F(DeviceGetNvSciSyncAttributes) F(EGLStreamConsumerAcquireFrame)
F(EGLStreamConsumerConnect) F(EGLStreamConsumerConnectWithFlags) F(EGLStreamConsumerDisconnect)
F(EGLStreamConsumerReleaseFrame) F(EGLStreamProducerConnect) F(EGLStreamProducerDisconnect)
F(EGLStreamProducerPresentFrame) F(EGLStreamProducerReturnFrame) F(EventCreateFromEGLSync)
F(ExternalMemoryGetMappedBuffer) F(ExternalMemoryGetMappedMipmappedArray) F(GLGetDevices) F(GLMapBufferObject)
F(GLMapBufferObjectAsync) F(GLRegisterBufferObject) F(GLSetBufferObjectMapFlags) F(GLSetGLDevice) F(GLUnmapBufferObject)
F(GLUnmapBufferObjectAsync) F(GLUnregisterBufferObject) F(GraphicsEGLRegisterImage) F(GraphicsGLRegisterBuffer)
F(GraphicsGLRegisterImage) F(GraphicsMapResources) F(GraphicsResourceGetMappedEglFrame)
F(GraphicsResourceGetMappedMipmappedArray) F(GraphicsResourceGetMappedPointer) F(GraphicsResourceSetMapFlags)
F(GraphicsSubResourceGetMappedArray) F(GraphicsUnmapResources) F(GraphicsUnregisterResource)
F(GraphicsVDPAURegisterOutputSurface) F(GraphicsVDPAURegisterVideoSurface) F(ImportExternalMemory)
F(ImportExternalSemaphore) S(SignalExternalSemaphoresAsync) S(SignalExternalSemaphoresAsync_v2) F(VDPAUGetDevice)
F(VDPAUSetVDPAUDevice) S(WaitExternalSemaphoresAsync) S(WaitExternalSemaphoresAsync_v2)
#undef WHAT

#define WHAT "managed memory"
F(LibraryGetManaged) F(MallocManaged) F(MemAdvise) F(MemAdvise_v2) S(MemDiscardAndPrefetchBatchAsync)
S(MemDiscardBatchAsync) S(MemPrefetchAsync) S(MemPrefetchAsync_v2) S(MemPrefetchBatchAsync) F(MemRangeGetAttribute)
F(MemRangeGetAttributes) S(StreamAttachMemAsync)
#undef WHAT

#define WHAT "building, reading or changing a graph; capture it from a stream"
F(DeviceGetGraphMemAttribute) F(DeviceGraphMemTrim) F(DeviceSetGraphMemAttribute) F(GraphAddChildGraphNode)
F(GraphAddDependencies) F(GraphAddDependencies_v2) F(GraphAddEmptyNode) F(GraphAddEventRecordNode)
F(GraphAddEventWaitNode) F(GraphAddExternalSemaphoresSignalNode) F(GraphAddExternalSemaphoresWaitNode)
F(GraphAddHostNode) F(GraphAddKernelNode) F(GraphAddMemAllocNode) F(GraphAddMemFreeNode) F(GraphAddMemcpyNode)
F(GraphAddMemcpyNode1D) F(GraphAddMemcpyNodeFromSymbol) F(GraphAddMemcpyNodeToSymbol) F(GraphAddMemsetNode)
F(GraphAddNode) F(GraphAddNode_v2) F(GraphChildGraphNodeGetGraph) F(GraphClone) F(GraphConditionalHandleCreate)
F(GraphConditionalHandleCreate_v2) F(GraphCreate) F(GraphDebugDotPrint) F(GraphDestroyNode)
F(GraphEventRecordNodeGetEvent) F(GraphEventRecordNodeSetEvent) F(GraphEventWaitNodeGetEvent)
F(GraphEventWaitNodeSetEvent) F(GraphExecChildGraphNodeSetParams) F(GraphExecEventRecordNodeSetEvent)
F(GraphExecEventWaitNodeSetEvent) F(GraphExecExternalSemaphoresSignalNodeSetParams)
F(GraphExecExternalSemaphoresWaitNodeSetParams) F(GraphExecGetFlags) F(GraphExecGetId) F(GraphExecHostNodeSetParams)
F(GraphExecKernelNodeSetParams) F(GraphExecMemcpyNodeSetParams) F(GraphExecMemcpyNodeSetParams1D)
F(GraphExecMemcpyNodeSetParamsFromSymbol) F(GraphExecMemcpyNodeSetParamsToSymbol) F(GraphExecMemsetNodeSetParams)
F(GraphExecNodeSetParams) F(GraphExecUpdate) F(GraphExternalSemaphoresSignalNodeGetParams)
F(GraphExternalSemaphoresSignalNodeSetParams) F(GraphExternalSemaphoresWaitNodeGetParams)
F(GraphExternalSemaphoresWaitNodeSetParams) F(GraphGetEdges) F(GraphGetEdges_v2) F(GraphGetId)
F(GraphGetRootNodes) F(GraphHostNodeGetParams) F(GraphHostNodeSetParams) S(GraphInstantiateWithParams)
F(GraphKernelNodeCopyAttributes) F(GraphKernelNodeGetAttribute) F(GraphKernelNodeGetParams)
F(GraphKernelNodeSetAttribute) F(GraphKernelNodeSetParams) F(GraphMemAllocNodeGetParams) F(GraphMemFreeNodeGetParams)
F(GraphMemcpyNodeGetParams) F(GraphMemcpyNodeSetParams) F(GraphMemcpyNodeSetParams1D)
F(GraphMemcpyNodeSetParamsFromSymbol) F(GraphMemcpyNodeSetParamsToSymbol) F(GraphMemsetNodeGetParams)
F(GraphMemsetNodeSetParams) F(GraphNodeFindInClone) F(GraphNodeGetContainingGraph) F(GraphNodeGetDependencies)
F(GraphNodeGetDependencies_v2) F(GraphNodeGetDependentNodes) F(GraphNodeGetDependentNodes_v2) F(GraphNodeGetEnabled)
F(GraphNodeGetLocalId) F(GraphNodeGetParams) F(GraphNodeGetToolsId) F(GraphNodeGetType) F(GraphNodeSetEnabled)
F(GraphNodeSetParams) F(GraphReleaseUserObject) F(GraphRemoveDependencies) F(GraphRemoveDependencies_v2)
F(GraphRetainUserObject) S(GraphUpload) S(StreamBeginCaptureToGraph) S(StreamUpdateCaptureDependencies)
S(StreamUpdateCaptureDependencies_v2) F(UserObjectCreate) F(UserObjectRelease) F(UserObjectRetain)
#undef WHAT

#define WHAT "arrays, textures or surfaces"
F(ArrayGetInfo) F(ArrayGetMemoryRequirements) F(ArrayGetPlane) F(ArrayGetSparseProperties) F(CreateSurfaceObject)
F(CreateTextureObject) F(DestroySurfaceObject) F(DestroyTextureObject) F(DeviceGetTexture1DLinearMaxWidth) F(FreeArray)
F(FreeMipmappedArray) F(GetChannelDesc) F(GetMipmappedArrayLevel) F(GetSurfaceObjectResourceDesc)
F(GetTextureObjectResourceDesc) F(GetTextureObjectResourceViewDesc) F(GetTextureObjectTextureDesc) F(Malloc3DArray)
F(MallocArray) F(MallocMipmappedArray) D(Memcpy2DArrayToArray) D(Memcpy2DFromArray) S(Memcpy2DFromArrayAsync)
D(Memcpy2DToArray) S(Memcpy2DToArrayAsync) D(MemcpyArrayToArray) D(MemcpyFromArray) S(MemcpyFromArrayAsync)
D(MemcpyToArray) S(MemcpyToArrayAsync) F(MipmappedArrayGetMemoryRequirements) F(MipmappedArrayGetSparseProperties)
#undef WHAT

#define WHAT "memory pools"
F(DeviceGetDefaultMemPool) F(DeviceGetMemPool) F(DeviceSetMemPool) S(MallocFromPoolAsync) F(MemGetDefaultMemPool)
F(MemGetMemPool) F(MemPoolCreate) F(MemPoolDestroy) F(MemPoolExportPointer) F(MemPoolExportToShareableHandle)
F(MemPoolGetAccess) F(MemPoolGetAttribute) F(MemPoolImportFromShareableHandle) F(MemPoolImportPointer)
F(MemPoolSetAccess) F(MemPoolSetAttribute) F(MemPoolTrimTo) F(MemSetMemPool)
#undef WHAT

#define WHAT "sharing with other processes"
F(IpcCloseMemHandle) F(IpcGetEventHandle) F(IpcGetMemHandle) F(IpcOpenEventHandle) F(IpcOpenMemHandle)
#undef WHAT

#define WHAT "access among GPUs"
F(DeviceDisablePeerAccess) F(DeviceEnablePeerAccess) F(DeviceGetP2PAtomicCapabilities) F(DeviceGetP2PAttribute)
F(LaunchCooperativeKernelMultiDevice) D(Memcpy3DPeer) S(Memcpy3DPeerAsync)
#undef WHAT

#define WHAT "copies in three dimensions, in batches or with attributes"
F(Malloc3D) D(Memcpy3D) S(Memcpy3DAsync) S(Memcpy3DBatchAsync) S(Memcpy3DWithAttributesAsync) S(MemcpyBatchAsync)
S(MemcpyWithAttributesAsync) D(Memset3D) S(Memset3DAsync)
#undef WHAT

#define WHAT "libraries of kernels, or this way to the driver"
F(GetDriverEntryPoint_ptsz) F(GetDriverEntryPointByVersion_ptsz) F(GetExportTable) F(GetFuncBySymbol)
F(KernelSetAttributeForDevice) F(LibraryEnumerateKernels) F(LibraryGetGlobal) F(LibraryGetKernel)
F(LibraryGetKernelCount) F(LibraryGetUnifiedFunction) F(LibraryLoadData) F(LibraryLoadFromFile) F(LibraryUnload)
#undef WHAT

#define WHAT "dividing or tuning the GPU, which others share"
F(CtxResetPersistingL2Cache) F(DevResourceGenerateDesc) F(DevSmResourceSplit) F(DevSmResourceSplitByCount)
F(DeviceGetCacheConfig) F(DeviceGetDevResource) F(DeviceGetExecutionCtx) F(DeviceGetLimit) F(DeviceGetSharedMemConfig)
F(DeviceSetCacheConfig) F(DeviceSetLimit) F(DeviceSetSharedMemConfig) F(ExecutionCtxDestroy)
F(ExecutionCtxGetDevResource) F(ExecutionCtxGetDevice) F(ExecutionCtxGetId) F(ExecutionCtxRecordEvent)
F(ExecutionCtxStreamCreate) F(ExecutionCtxSynchronize) F(ExecutionCtxWaitEvent) F(FuncSetSharedMemConfig)
F(GreenCtxCreate) F(OccupancyMaxActiveClusters) F(OccupancyMaxPotentialClusterSize) S(StreamGetDevResource)
F(ThreadGetCacheConfig) F(ThreadGetLimit) F(ThreadSetCacheConfig) F(ThreadSetLimit)
#undef WHAT

#define WHAT __func__
F(ChooseDevice) F(DeviceFlushGPUDirectRDMAWrites) F(DeviceGetByPCIBusId) F(DeviceGetHostAtomicCapabilities)
F(DeviceRegisterAsyncNotification) F(DeviceUnregisterAsyncNotification) F(FuncGetParamCount) F(FuncGetParamInfo)
F(InitDevice) S(LaunchHostFunc_v2) F(LogsCurrent) F(LogsDumpToFile) F(LogsDumpToMemory) F(LogsRegisterCallback)
F(LogsUnregisterCallback) F(OccupancyAvailableDynamicSMemPerBlock) F(SetDoubleForDevice) F(SetDoubleForHost)
F(SetValidDevices) S(StreamCopyAttributes) S(StreamGetAttribute) S(StreamSetAttribute)
#undef WHAT

cudaError_t __cudaGetProcAddress(void) { return cudaGetExportTable(); }
