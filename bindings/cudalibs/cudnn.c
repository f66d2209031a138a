/* cuDNN. */
#include "internal.h"

static const statuses own = {.invalid = 2000, .unsupported = 3000, .failed = 5000};

#include "cudnn.def"

/* A status is named by its category. */
const char *cudnnGetErrorString(int status) {
	static const char *const categories[] = {
		"CUDNN_STATUS_SUCCESS",       "CUDNN_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_BAD_PARAM",
		"CUDNN_STATUS_NOT_SUPPORTED", "CUDNN_STATUS_INTERNAL_ERROR",  "CUDNN_STATUS_EXECUTION_FAILED",
	};
	return status == 0 || (status > 1000 && status < 6000) ? categories[status / 1000] : "CUDNN_UNKNOWN_STATUS";
}

void cudnnGetLastErrorString(char *message, size_t room) {
	if (message) snprintf(message, room, "%s", reason);
	reason[0] = 0;
}

/* The rest of what PyTorch binds. */
#define F(name) REFUSED(cudnn##name)
#define DESCRIPTOR(name) F(Create##name##Descriptor) F(Destroy##name##Descriptor)

#define WHAT "cuDNN's CTC loss; in PyTorch, run it under torch.backends.cudnn.flags(enabled=False)"
DESCRIPTOR(CTCLoss) F(CTCLoss) F(CTCLoss_v8) F(GetCTCLossWorkspaceSize) F(GetCTCLossWorkspaceSize_v8) F(SetCTCLossDescriptorEx)
F(SetCTCLossDescriptor_v9)
#undef WHAT

#define WHAT "cuDNN's legacy convolutions, pooling or activations; use its graph interface"
DESCRIPTOR(Activation) DESCRIPTOR(Convolution) DESCRIPTOR(Filter) DESCRIPTOR(Pooling) F(ConvolutionBackwardData)
F(ConvolutionBackwardFilter) F(ConvolutionBiasActivationForward) F(ConvolutionForward) F(FindConvolutionBackwardDataAlgorithmEx)
F(FindConvolutionBackwardFilterAlgorithmEx) F(FindConvolutionForwardAlgorithmEx) F(GetConvolutionBackwardDataAlgorithm_v7)
F(GetConvolutionBackwardDataWorkspaceSize) F(GetConvolutionBackwardFilterAlgorithm_v7) F(GetConvolutionBackwardFilterWorkspaceSize)
F(GetConvolutionForwardAlgorithm_v7) F(GetConvolutionForwardWorkspaceSize) F(GetFilterNdDescriptor) F(PoolingForward)
F(SetActivationDescriptor) F(SetConvolutionGroupCount) F(SetConvolutionMathType) F(SetConvolutionNdDescriptor)
F(SetFilterNdDescriptor) F(SetPooling2dDescriptor)
#undef WHAT
