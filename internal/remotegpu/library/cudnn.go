package library

import (
	"encoding/binary"
	"fmt"
)

// Constants of cudnn_graph.h.
const (
	variantPack = 16 // a cudnnBackendDescriptorType_t

	typeHandle     = 0
	typeBoolean    = 2
	typeInt64      = 3
	typeDouble     = 5
	typePointer    = 6
	typeDescriptor = 15
	typeChar       = 24
	typeFraction   = 26
	lastType       = 30
)

var (
	dnnHandle     = &Type{Name: "cudnnHandle_t", Create: "cudnnCreate", SetStream: "cudnnSetStream"}
	tensorType    = &Type{Name: "cudnnTensorDescriptor_t", Create: "cudnnCreateTensorDescriptor", Destroy: "cudnnDestroyTensorDescriptor"}
	dropoutType   = &Type{Name: "cudnnDropoutDescriptor_t", Destroy: "cudnnDestroyDropoutDescriptor"}
	rnnType       = &Type{Name: "cudnnRNNDescriptor_t", Destroy: "cudnnDestroyRNNDescriptor"}
	sequencesType = &Type{Name: "cudnnRNNDataDescriptor_t", Destroy: "cudnnDestroyRNNDataDescriptor"}
	samplerType   = &Type{Name: "cudnnSpatialTransformerDescriptor_t", Destroy: "cudnnDestroySpatialTransformerDescriptor"}
	// No function here makes an activation, so it is always NULL.
	activationType = &Type{Name: "cudnnActivationDescriptor_t"}
	// A variant pack holds the addresses for one execution.
	backendType = &Type{
		Name: "cudnnBackendDescriptor_t", Destroy: "cudnnBackendDestroyDescriptor",
		Kept: func(create Call) bool { return create.Args[0].Word != variantPack },
	}
)

var dnn = &Library{
	Name: "cuDNN 9", File: "libcudnn.so.9", Package: "nvidia-cudnn-cu13", LastError: "cudnnGetLastErrorString", Functions: dnnFunctions(),
}

func dnnFunctions() []*Function {
	h, tensor, activation, backend := handle(dnnHandle), object(tensorType), object(activationType), object(backendType)
	dropout, rnn, sequences, sampler := object(dropoutType), object(rnnType), object(sequencesType), object(samplerType)
	written := Param{Kind: Tensor, Type: tensorType}
	return []*Function{
		fn("cudnnGetVersion", Value),
		fn("cudnnGetCudartVersion", Value),
		fn("cudnnGetProperty", Query, i32, out(4)),
		fn("cudnnCreate", Create, created(dnnHandle)),
		fn("cudnnDestroy", Destroy, h),
		fn("cudnnSetStream", SetStream, h, stream),
		fn("cudnnGetStream", GetStream, h, out(8)),

		fn("cudnnBackendCreateDescriptor", Create, i32, created(backendType)),
		fn("cudnnBackendSetAttribute", SetAttribute, backend, i32, i32, i64, Param{Vary: backendValue(In)}),
		fn("cudnnBackendFinalize", Finalize, backend),
		fn("cudnnBackendGetAttribute", Inspect, backend, i32, i32, i64, out(8), Param{Vary: backendValue(Out)}),
		fn("cudnnBackendDestroyDescriptor", Destroy, backend),
		fn("cudnnBackendExecute", Work, h, backend, backend),

		fn("cudnnCreateTensorDescriptor", Create, created(tensorType)),
		fn("cudnnSetTensorNdDescriptor", Set, tensor, i32, i32, in(4).times(2), in(4).times(2)),
		fn("cudnnGetTensorNdDescriptor", Inspect, tensor, i32, out(4), out(4), out(4).times(1).filled(3), out(4).times(1).filled(3)),
		fn("cudnnDestroyTensorDescriptor", Destroy, tensor),

		fn("cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize", Query, h, i32, i32, tensor, tensor, tensor, tensor, activation, out(8)),
		fn("cudnnGetBatchNormalizationBackwardExWorkspaceSize", Query, h, i32, i32, tensor, tensor, tensor, tensor, tensor, tensor, activation, out(8)),
		fn("cudnnGetBatchNormalizationTrainingExReserveSpaceSize", Query, h, i32, i32, activation, tensor, out(8)),
		fn("cudnnBatchNormalizationForwardInference", Work, h, i32, scalar, scalar, tensor, ptr, tensor, ptr, tensor, ptr, ptr, ptr, ptr, f64),
		fn("cudnnBatchNormalizationForwardTrainingEx", Work, h, i32, i32, scalar, scalar, tensor, ptr, tensor, ptr, tensor, ptr,
			tensor, ptr, ptr, f64, ptr, ptr, f64, ptr, ptr, activation, ptr, i64, ptr, i64),
		fn("cudnnBatchNormalizationBackwardEx", Work, h, i32, i32, scalar, scalar, scalar, scalar,
			tensor, ptr, tensor, ptr, tensor, ptr, tensor, ptr, tensor, ptr, tensor, ptr, ptr, ptr, ptr, f64, ptr, ptr, activation, ptr, i64, ptr, i64),

		fn("cudnnCreateDropoutDescriptor", Create, created(dropoutType)),
		fn("cudnnDropoutGetStatesSize", Query, h, out(8)),
		fn("cudnnSetDropoutDescriptor", Work, dropout, h, f32, ptr, i64, i64).of("cudnnRestoreDropoutDescriptor"),
		fn("cudnnRestoreDropoutDescriptor", Set, dropout, h, f32, ptr, i64, i64),
		fn("cudnnDestroyDropoutDescriptor", Destroy, dropout),
		fn("cudnnCreateRNNDescriptor", Create, created(rnnType)),
		fn("cudnnSetRNNDescriptor_v8", Set, rnn, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, i32, dropout, i32),
		fn("cudnnDestroyRNNDescriptor", Destroy, rnn),
		fn("cudnnCreateRNNDataDescriptor", Create, created(sequencesType)),
		fn("cudnnSetRNNDataDescriptor", Set, sequences, i32, i32, i32, i32, i32, in(4).times(4), scalar),
		fn("cudnnDestroyRNNDataDescriptor", Destroy, sequences),
		fn("cudnnGetRNNTempSpaceSizes", Query, h, rnn, i32, sequences, out(8), out(8)),
		fn("cudnnGetRNNWeightSpaceSize", Query, h, rnn, out(8)),
		fn("cudnnGetRNNWeightParams", Query, h, rnn, i32, i64, ptr, i32, written, out(8), written, out(8)),
		fn("cudnnRNNForward", Work, h, rnn, i32, ptr, sequences, ptr, sequences, ptr, tensor, ptr, ptr, tensor, ptr, ptr, i64, ptr, i64, ptr, i64, ptr),
		fn("cudnnRNNBackwardData_v8", Work, h, rnn, ptr, sequences, ptr, ptr, sequences, ptr, tensor, ptr, ptr, ptr, tensor, ptr, ptr, ptr,
			i64, ptr, i64, ptr, i64, ptr),
		fn("cudnnRNNBackwardWeights_v8", Work, h, rnn, i32, ptr, sequences, ptr, tensor, ptr, sequences, ptr, i64, ptr, i64, ptr, i64, ptr),

		fn("cudnnCreateSpatialTransformerDescriptor", Create, created(samplerType)),
		fn("cudnnSetSpatialTransformerNdDescriptor", Set, sampler, i32, i32, i32, in(4).times(3)),
		fn("cudnnDestroySpatialTransformerDescriptor", Destroy, sampler),
		fn("cudnnSpatialTfGridGeneratorForward", Work, h, sampler, ptr, ptr),
		fn("cudnnSpatialTfGridGeneratorBackward", Work, h, sampler, ptr, ptr),
		fn("cudnnSpatialTfSamplerForward", Work, h, sampler, scalar, tensor, ptr, ptr, scalar, tensor, ptr),
		fn("cudnnSpatialTfSamplerBackward", Work, h, sampler, scalar, tensor, ptr, scalar, tensor, ptr, scalar, tensor, ptr, ptr, scalar, ptr),
	}
}

// DescribeTensor returns the encoded call that sets a descriptor as the one that inspect reads, or nil if that has no shape.
func DescribeTensor(inspect func(Call) (Reply, error)) []byte {
	const maxDimensions = 8
	r, err := inspect(Call{Find("cudnnGetTensorNdDescriptor"), []Arg{{}, {Word: maxDimensions}, {Word: 1}, {Word: 1}, {Word: 1}, {Word: 1}}})
	if err != nil || len(r.Out[3]) == 0 || len(r.Out[4]) == 0 {
		return nil
	}
	number := func(b []byte) Arg { return Arg{Word: uint64(binary.NativeEndian.Uint32(b))} }
	return Call{Find("cudnnSetTensorNdDescriptor"), []Arg{{}, number(r.Out[2]), number(r.Out[3]), {Word: 1, Data: r.Out[4]}, {Word: 1, Data: r.Out[5]}}}.Encode()
}

// backendValue describes the array of an attribute that is set or read. The program supplies the descriptors in both cases.
func backendValue(direction Kind) func([]Arg) (Param, error) {
	return func(args []Arg) (Param, error) {
		p := Param{Kind: direction, Size: 4, Count: 3}
		if direction == Out {
			p.Filled = 4
		}
		switch t := args[2].Word; {
		case t == typeDescriptor:
			p = Param{Kind: Object, Type: backendType, List: true, Count: 3, Filled: p.Filled}
		case t > lastType, direction == Out && (t == typeHandle || t == typePointer):
			return p, fmt.Errorf("a remote GPU does not support attributes of type %d here", t)
		case t == typeHandle:
			p = Param{Kind: Handle, Type: dnnHandle, List: true, Count: 3}
		case t == typePointer: // a tensor that is passed by value lies on the host
			p = Param{Kind: Scalar, List: true, Count: 3}
		case t == typeBoolean, t == typeChar:
			p.Size = 1
		case t == typeInt64, t == typeDouble:
			p.Size = 8
		case t == typeFraction:
			p.Size = 16
		}
		return p, nil
	}
}
