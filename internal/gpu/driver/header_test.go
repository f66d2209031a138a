//go:build linux && !tutti_static

package driver

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// compile returns the path of a library that is made of C source.
func compile(t *testing.T, source string, flags ...string) string {
	t.Helper()
	library := filepath.Join(t.TempDir(), "lib.so")
	cc := exec.Command(testenv.Program(t, "cc"), append(flags, "-shared", "-fPIC", "-o", library, "-xc", "-")...)
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return library
}

// The header is that of the oldest CUDA that tutti supports.
func TestNumbersAndNamesAreThoseOfCudaH(t *testing.T) {
	headers, _ := filepath.Glob(filepath.Join(testenv.Conda(t, "cuda"), "targets/*/include/cuda.h"))
	if len(headers) == 0 {
		t.Fatal("the tool set has no cuda.h")
	}
	source := "#include <stddef.h>\n#include <cuda.h>\n"
	for name, value := range map[string]uintptr{
		"CUDA_VERSION": oldestVersion, "CUDA_ERROR_INVALID_VALUE": errInvalidValue, "CUDA_ERROR_OUT_OF_MEMORY": errOutOfMemory,
		"CUDA_ERROR_STUB_LIBRARY": errStubLibrary, "CUDA_ERROR_INVALID_CONTEXT": errInvalidContext, "CUDA_ERROR_ALREADY_MAPPED": errAlreadyMapped,
		"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED": errPeerAccessAlreadyEnabled, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT": errCaptureImplicit,

		"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": needs[0].attribute, "CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING": needs[1].attribute,
		"CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED": needs[2].attribute, "CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS": needs[3].attribute,
		"CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": attrMultiprocessors, "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": attrMaxDynamicShared,

		"CU_POINTER_ATTRIBUTE_MEMORY_TYPE": pointerMemoryType, "CU_POINTER_ATTRIBUTE_BUFFER_ID": pointerBufferID,
		"CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": pointerOrdinal, "CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE": pointerIPCCapable,
		"CU_POINTER_ATTRIBUTE_RANGE_START_ADDR": pointerRangeStart, "CU_POINTER_ATTRIBUTE_RANGE_SIZE": pointerRangeSize,

		"CU_MEMHOSTREGISTER_PORTABLE": registerPortable, "CU_MEMHOSTREGISTER_DEVICEMAP": registerDeviceMap,
		"CU_MEMORYTYPE_DEVICE": memoryDevice, "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS": ipcLazyPeerAccess, "CU_STREAM_NON_BLOCKING": streamNonBlocking,
		"CU_JIT_ERROR_LOG_BUFFER": jitErrorLog, "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": jitErrorLogSize,
		"CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT": launchBuffer, "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT": launchBufferSize,
		"CU_STREAM_CAPTURE_STATUS_ACTIVE": captureActive, "CU_STREAM_ADD_CAPTURE_DEPENDENCIES": addDependencies,
		"CU_USER_OBJECT_NO_DESTRUCTOR_SYNC": noDestructorSync, "CU_GRAPH_USER_OBJECT_MOVE": moveUserObjectCount,
		"CU_EVENT_RECORD_EXTERNAL": eventRecordExternal, "CU_EVENT_WAIT_EXTERNAL": eventWaitExternal, "sizeof(CUipcMemHandle)": 8 * uintptr(len(Handle{})),

		"CU_STREAM_MEM_OP_WAIT_VALUE_64": memOpWait64, "CU_STREAM_MEM_OP_WRITE_VALUE_64": memOpWrite64, "CU_STREAM_WAIT_VALUE_GEQ": 0,
		"sizeof(CUstreamBatchMemOpParams)":                      8 * uintptr(len(frame{}.words)) / MaxFlagOps,
		"offsetof(CUstreamBatchMemOpParams, waitValue.address)": 8, "offsetof(CUstreamBatchMemOpParams, writeValue.value64)": 16,
	} {
		source += fmt.Sprintf("_Static_assert(%s == %d, %[1]q);\n", name, value)
	}
	header, err := os.ReadFile(headers[0])
	if err != nil {
		t.Fatal(err)
	}
	words := strings.FieldsFunc(string(header), func(r rune) bool { return strings.ContainsRune(" \t\n()", r) })
	for _, f := range functions {
		if !slices.Contains(words, f.name) {
			t.Errorf("cuda.h has no %s", f.name)
		} else if slices.Contains(words, f.name+"_v2") {
			t.Errorf("cuda.h has a second version of %s", f.name)
		}
	}
	compile(t, source, "-I", filepath.Dir(headers[0]))
}

func TestUnusableDriversAreExplained(t *testing.T) {
	saved := make([]function, len(functions))
	for i, f := range functions {
		saved[i] = *f
	}
	defer func() {
		for i, f := range functions {
			*f = saved[i]
		}
	}()
	for _, c := range []struct {
		version, versionCode, initCode int
		lacks                          *function
		mention                        string
	}{
		{version: 11080, mention: "too old"},
		{version: 12000, lacks: cuStreamBatchMemOp, mention: "too old"},
		{versionCode: errStubLibrary, mention: "the toolkit's stub"},
		{version: 12000, initCode: 100, mention: "(CUDA error 100); see whether nvidia-smi"},
	} {
		source := fmt.Sprintf("int cuDriverGetVersion(int* v) { *v = %d; return %d; }\n", c.version, c.versionCode)
		for _, f := range functions {
			if f != cuDriverGetVersion && f != c.lacks {
				source += fmt.Sprintf("int %s(void) { return %d; }\n", f.name, c.initCode)
			}
		}
		if _, err := loadFrom(compile(t, source)); err == nil || !strings.Contains(err.Error(), c.mention) {
			t.Errorf("%+v: got the error %v", c, err)
		}
	}
}
