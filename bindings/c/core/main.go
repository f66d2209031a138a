//go:build cgo && linux

// Core is the Go half of libtutti. It is built as libtutti-core.so, which the C half loads on first use.
//
// Each core_NAME implements tutti_NAME of tutti.h, and runs its body under [guard].
package main

/*
#cgo CFLAGS: -I${SRCDIR}/..
#include "caller.h"

static inline int look_up(caller *self) { return self->look_up(self); }
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"time"
	"unsafe"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/gpu/stream"
)

func main() {}

// A thread that has returned to C keeps its processor until the runtime notices. With one processor, as on a rank
// that is bound to one core, a call that was only started would wait for that.
func init() { runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 4)) }

// guard runs the body of an exported function, and turns its error, or its panic, into a status and a message.
func guard(self *C.caller, body func() error) C.int {
	yieldInTime(self)
	if err := protect(body); err != nil {
		return report(self, err)
	}
	return C.TUTTI_OK
}

// timeSlice is how long Go's runtime lets a goroutine run. For a thread that calls from C, the time between calls counts.
const timeSlice = 10 * time.Millisecond

var loaded = time.Now()

// yieldInTime keeps a thread that makes call after call within its time slice. Otherwise the runtime takes its processor
// at the end of each, and its monitor then wakes some sixty times, which costs a rank with no spare core about 4%.
func yieldInTime(self *C.caller) {
	now := time.Since(loaded)
	if used := now - time.Duration(self.slice_began); used > timeSlice*6/10 {
		if self.slice_began = C.int64_t(now); used < timeSlice*12/10 { // or else it is too late
			runtime.Gosched()
		}
	}
}

// protect turns a panic, which would end the program, into an error.
func protect(fn func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("internal error: %v\n%s", p, debug.Stack())
		}
	}()
	return fn()
}

// A refusal is an error that has left everything as it was.
type refusal struct{ error }

func refuse(format string, args ...any) error { return refusal{fmt.Errorf(format, args...)} }

var errPending = errors.New("the call has not finished")

func report(self *C.caller, err error) C.int {
	if err == errPending {
		return C.TUTTI_PENDING // which is no failure, and so leaves the latest one's message
	}
	text := err.Error()
	if !strings.HasPrefix(text, "tutti: ") {
		text = "tutti: " + text
	}
	message := unsafe.Slice((*byte)(unsafe.Pointer(&self.message)), len(self.message))
	message[copy(message[:len(message)-1], text)] = 0
	self.rank = -1
	if errors.Is(err, stream.ErrAbandoned) { // programs excuse a peer's failure as they close
		return C.TUTTI_FAILED
	}
	if peer, ok := errors.AsType[*tutti.PeerError](err); ok {
		self.rank = C.int(peer.Rank)
		return C.TUTTI_PEER
	}
	switch {
	case errors.As(err, new(*tutti.MismatchError)):
		return C.TUTTI_MISMATCH
	case errors.Is(err, context.DeadlineExceeded):
		return C.TUTTI_TIMED_OUT
	case errors.Is(err, errInterrupted):
		return C.TUTTI_INTERRUPTED
	case errors.As(err, new(refusal)):
		return C.TUTTI_REFUSED
	}
	return C.TUTTI_FAILED
}

// interrupted lets the calling thread handle its signals, and reports whether it wants to give up.
func interrupted(self *C.caller) bool { return C.look_up(self) != 0 }

// errNull is the error for a pointer that a function cannot do without.
func errNull(name string) error { return refuse("%s is NULL", name) }
