package libhost

import (
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// request gives a function's first arguments, and leaves the others NULL.
func request(name string, words ...uint64) []byte {
	f := library.Find(name)
	c := library.Call{Function: f, Args: make([]library.Arg, len(f.Params))}
	for i, w := range words {
		c.Args[i].Word = w
	}
	return c.Encode()
}

func TestRequestsNameOnlyWhatTheClientHas(t *testing.T) {
	var s Session
	kind := library.Find("cudnnBackendFinalize").Params[0].Type
	s.add(5, &descriptor{kind: kind})
	owns := func(addr uintptr) bool { return addr >= 1000 && addr < 2000 }
	for _, c := range []struct {
		request  []byte
		onStream bool
		want     string
	}{
		{request("cublasSdot_v2", 0, 1, 1000, 1, 2000), true, ""},
		{request("cublasSdot_v2", 0, 1, 1000, 1, 2001), true, "not GPU memory"},
		{request("cublasSgemv_v2", 0, 0, 1, 1, 64), true, "not GPU memory"},
		{request("cublasSdot_v2"), false, "goes to a stream"},
		{request("cudnnBackendFinalize", 5), true, "goes to a stream"},
		{request("cudnnBackendFinalize", 5), false, ""},
		{request("cudnnBackendFinalize", 6), false, "has been destroyed"},
		{request("cudnnBackendDestroyDescriptor", 0), false, "keeps no such"},
		{request("cudnnGetTensorNdDescriptor", 5), false, "is no cudnnTensorDescriptor_t"},
		{request("cudnnBackendCreateDescriptor", 1, 5), false, "is taken"},
		{request("cublasLtMatmulDescCreate", 7), false, "keeps no such"},
		{request("cublasDestroy_v2", 7), false, "keeps no such"},
		{request("cudnnSetStream", 5), false, "keeps no such"},
	} {
		_, err := s.Prepare(c.request, c.onStream, owns)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q: got %v, want %q", c.request, err, c.want)
		}
	}
}
