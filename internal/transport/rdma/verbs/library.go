package verbs

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A function is an entry point of the library.
type function struct {
	name string
	addr uintptr
}

var functions []*function

func need(name string) *function {
	f := &function{name: name}
	functions = append(functions, f)
	return f
}

var (
	errnoLocation  = need("__errno_location")
	forkInit       = need("ibv_fork_init")
	getDeviceList  = need("ibv_get_device_list")
	freeDeviceList = need("ibv_free_device_list")
	openDevice     = need("ibv_open_device")
	closeDevice    = need("ibv_close_device")
	queryDevice    = need("ibv_query_device")
	queryPort      = need("ibv_query_port")
	queryGIDTable  = need("_ibv_query_gid_table")
	queryPKey      = need("ibv_query_pkey")
	allocPD        = need("ibv_alloc_pd")
	freePD         = need("ibv_dealloc_pd")
	registerMR     = need("ibv_reg_mr_iova2")
	deregisterMR   = need("ibv_dereg_mr")
	createChannel  = need("ibv_create_comp_channel")
	destroyChannel = need("ibv_destroy_comp_channel")
	createCQ       = need("ibv_create_cq")
	destroyCQ      = need("ibv_destroy_cq")
	getCQEvent     = need("ibv_get_cq_event")
	ackCQEvents    = need("ibv_ack_cq_events")
	createQP       = need("ibv_create_qp")
	modifyQP       = need("ibv_modify_qp")
	destroyQP      = need("ibv_destroy_qp")
	getEvent       = need("ibv_get_async_event")
	ackEvent       = need("ibv_ack_async_event")
	statusText     = need("ibv_wc_status_str")
)

// forkSafe is set by load.
var forkSafe bool

var load = sync.OnceValue(func() error {
	find, err := openLibrary()
	if err != nil {
		return err
	}
	for _, f := range functions {
		if f.addr = find(f.name); f.addr == 0 {
			return fmt.Errorf("libibverbs has no %s; install rdma-core 32 or newer", f.name)
		}
	}
	if ask := find("ibv_is_fork_initialized"); ask != 0 && int32(invoke(ask, nil)) == forkUnneeded {
		forkSafe = true
	} else {
		_ = forkInit.do() // refused if another user of the library has registered memory, and so decided
	}
	return nil
})

// ForkSafe reports whether the kernel gives a forked child its own copy of registered pages, as
// Linux does since 5.12. If not, a child lacks them, so only whole pages of one's own may be registered.
func ForkSafe() bool { return load() == nil && forkSafe }

// call returns the function's result, and errno.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) (uintptr, syscall.Errno) {
	runtime.LockOSThread() // errno belongs to a thread
	defer runtime.UnlockOSThread()
	errno := at[int32](invoke(errnoLocation.addr, nil))
	*errno = 0
	result := invoke(f.addr, args)
	return result, syscall.Errno(*errno)
}

// create calls a function that returns a pointer, or null and errno.
//
//go:uintptrescapes
func (f *function) create(args ...uintptr) (uintptr, error) {
	result, errno := f.call(args...)
	if result == 0 {
		return 0, fmt.Errorf("%s: %w", f.name, cmp.Or(errno, unix.EINVAL))
	}
	return result, nil
}

// do calls a function that returns zero, or else an error number, or -1 and errno.
//
//go:uintptrescapes
func (f *function) do(args ...uintptr) error {
	result, errno := f.call(args...)
	if int32(result) < 0 && errno != 0 {
		result = uintptr(errno)
	}
	return failure(f.name, result)
}

func failure(name string, result uintptr) error {
	code := int32(result)
	if code == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", name, syscall.Errno(max(code, -code)))
}

// at returns the C object at addr.
func at[T any](addr uintptr) *T { return *(**T)(unsafe.Pointer(&addr)) }

func (s Status) String() string {
	text, _ := statusText.call(uintptr(s))
	return unix.BytePtrToString(at[byte](text))
}
