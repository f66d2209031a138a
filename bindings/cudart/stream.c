/* Streams, events and graphs. */
#include "internal.h"

cudaError_t cudaStreamCreate(word stream) { return CALL(NewStream, stream, 0, 0); }
cudaError_t cudaStreamCreateWithFlags(word stream, unsigned flags) { return CALL(NewStream, stream, flags, 0); }
cudaError_t cudaStreamCreateWithPriority(word stream, unsigned flags, int priority) { return CALL(NewStream, stream, flags, priority); }
cudaError_t cudaStreamDestroy(word stream) { return CALL(CloseStream, stream); }
ON_STREAM(cudaStreamSynchronize, (word stream), return CALL(SyncStream, STREAM(stream));)
ON_STREAM(cudaStreamQuery, (word stream), return CALL(QueryStream, STREAM(stream));)
ON_STREAM(cudaStreamGetFlags, (word stream, word flags), return CALL(StreamFlags, flags, STREAM(stream));)
ON_STREAM(cudaStreamGetPriority, (word stream, word priority), return CALL(StreamPriority, priority, STREAM(stream));)
ON_STREAM(cudaStreamGetDevice, (word stream, word device), return CALL(StreamDevice, device, STREAM(stream));)
ON_STREAM(cudaStreamGetId, (word stream, word id), return CALL(StreamID, id, STREAM(stream));)

ON_STREAM(cudaLaunchHostFunc, (word stream, word function, word data), return CALL(HostFunction, STREAM(stream), function, data);)
ON_STREAM(cudaStreamAddCallback, (word stream, word function, word data, unsigned flags),
	  return flags ? FAIL(cudaErrorInvalidValue, "the flags must be 0") : CALL(Callback, STREAM(stream), function, stream, data);)

/* The one flag that there is ties a graph to an event outside it. */
#define NO_FLAGS TRY(flags == 0 ? cudaSuccess : FAIL(flags == 1 ? cudaErrorNotSupported : cudaErrorInvalidValue, "the flags must be 0 on a remote GPU"));

cudaError_t cudaEventCreate(word event) { return CALL(NewEvent, event, 0); }
cudaError_t cudaEventCreateWithFlags(word event, unsigned flags) { return CALL(NewEvent, event, flags); }
cudaError_t cudaEventDestroy(word event) { return CALL(CloseEvent, event); }
cudaError_t cudaEventSynchronize(word event) { return CALL(SyncEvent, event); }
cudaError_t cudaEventQuery(word event) { return CALL(QueryEvent, event); }
cudaError_t cudaEventElapsedTime(word milliseconds, word start, word end) { return CALL(Elapsed, milliseconds, start, end); }
ON_STREAM(cudaEventRecord, (word event, word stream), return CALL(Record, event, STREAM(stream));)
ON_STREAM(cudaEventRecordWithFlags, (word event, word stream, unsigned flags), NO_FLAGS return CALL(Record, event, STREAM(stream));)
ON_STREAM(cudaStreamWaitEvent, (word stream, word event, unsigned flags), NO_FLAGS return CALL(Wait, STREAM(stream), event);)

ON_STREAM(cudaStreamBeginCapture, (word stream, int mode), return CALL(BeginCapture, STREAM(stream), mode);)
ON_STREAM(cudaStreamEndCapture, (word stream, word graph), return CALL(EndCapture, graph, STREAM(stream));)
ON_STREAM(cudaStreamIsCapturing, (word stream, word status), return CALL(CaptureStatus, status, 0, STREAM(stream));)
cudaError_t cudaThreadExchangeStreamCaptureMode(word mode) { return CALL(ExchangeCaptureMode, mode); }

/* The arguments that follow these are about nodes too, and mean nothing without them. */
#define CAPTURE_INFO(name)                                                                                   \
	ON_STREAM(name, (word stream, int *status, word id, word graph, word nodes),                         \
		  TRY(CALL(CaptureStatus, (word)status, id, STREAM(stream)));                                \
		  return *status && (graph || nodes) ? FAIL(cudaErrorNotSupported, "a remote GPU's graphs do not show their nodes") : cudaSuccess;)

cudaError_t cudaGraphGetNodes(word graph, word nodes, word count) {
	return nodes ? FAIL(cudaErrorNotSupported, "a remote GPU's graphs do not show their nodes") : CALL(CountNodes, count, graph);
}

cudaError_t cudaGraphDestroy(word graph) { return CALL(CloseGraph, graph); }
cudaError_t cudaGraphInstantiate(word ready, word graph, unsigned long long flags) { return CALL(Instantiate, ready, graph, flags); }
cudaError_t cudaGraphInstantiateWithFlags(word ready, word graph, unsigned long long flags) { return CALL(Instantiate, ready, graph, flags); }
cudaError_t cudaGraphExecDestroy(word ready) { return CALL(CloseInstance, ready); }

/* The core queues the graph's work up to each call of libnccl, which has to be made from here. */
static cudaError_t launch_graph(const char *function, word ready, word stream) {
	struct { size_t next; runtime_replay replay; const void *data; size_t bytes; } at = {0};
	for (;;) {
		TRY(forward(function, RUNTIME_CALL(LaunchGraph, (word)&at, ready, stream)));
		if (!at.replay) return cudaSuccess;
		if (at.replay(at.data, at.bytes, stream) != 0) return fail(function, cudaErrorUnknown, "a call of libnccl in the graph has failed");
	}
}

ON_STREAM(cudaGraphLaunch, (word ready, word stream), return launch_graph(__func__, ready, STREAM(stream));)

#if CUDA_MAJOR >= 13
CAPTURE_INFO(cudaStreamGetCaptureInfo)
#else
CAPTURE_INFO(cudaStreamGetCaptureInfo_v2)
CAPTURE_INFO(cudaStreamGetCaptureInfo_v3)
ON_STREAM(cudaStreamGetCaptureInfo, (word stream, word status, word id), return CALL(CaptureStatus, status, id, STREAM(stream));)
cudaError_t cudaEventElapsedTime_v2(word milliseconds, word start, word end) { return CALL(Elapsed, milliseconds, start, end); }
#endif
