//go:build cgo && linux

package main

/*
#include <signal.h>

#include "caller.h"
#include "runtime.h"

static inline void run_function(uintptr_t function, uintptr_t a, uintptr_t b, uintptr_t c) {
	((void (*)(uintptr_t, uintptr_t, uintptr_t))function)(a, b, c);
}

static inline void take_signals(sigset_t mask) {
	sigset_t own;
	pthread_sigmask(SIG_SETMASK, &mask, &own);
	pthread_sigmask(SIG_SETMASK, &own, NULL);
}
*/
import "C"

import (
	"sync"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/cudart"
	"github.com/tutti/tutti/internal/progress"
)

//export core_private_runtime
func core_private_runtime(self *C.caller, call *C.runtime_call, code *C.int) C.int {
	return guard(self, func() error {
		defer inRuntime.leave(inRuntime.enter(self))
		t := cudart.Thread{
			ID:          uintptr(unsafe.Pointer(self)),
			Device:      (*int32)(&self.device),
			CaptureMode: (*int32)(&self.capture_mode),
			Run:         runFunction,
		}
		name := unsafe.String((*byte)(unsafe.Pointer(call.name)), call.name_bytes)
		err := cudart.Call(&t, name, (*cudart.Words)(unsafe.Pointer(&call.words)))
		if *code = C.int(cudart.Code(err)); err != nil {
			report(self, err)
		}
		return nil
	})
}

func runFunction(function uintptr, args [3]uintptr) {
	C.run_function(C.uintptr_t(function), C.uintptr_t(args[0]), C.uintptr_t(args[1]), C.uintptr_t(args[2]))
}

// inRuntime has the threads that are in a call of the runtime. Their waits never look up, so one goroutine takes the
// process's signals for them.
var inRuntime = callers{set: map[*C.caller]bool{}}

type callers struct {
	first sync.Once
	mu    sync.Mutex
	set   map[*C.caller]bool
}

func (c *callers) enter(self *C.caller) *C.caller {
	c.first.Do(func() {
		adoptEnvironment()
		go c.takeSignals()
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.set[self] = true
	return self
}

func (c *callers) leave(self *C.caller) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.set, self)
}

func (c *callers) takeSignals() {
	for range time.Tick(progress.Tick) {
		var masks []C.sigset_t
		c.mu.Lock()
		for self := range c.set {
			masks = append(masks, *(*C.sigset_t)(self.mask))
		}
		c.mu.Unlock()
		for _, mask := range masks {
			C.take_signals(mask)
		}
	}
}
