//go:build linux && !tutti_static

package bindings

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

func TestMain(m *testing.M) {
	remotetest.Work(distinct{&gputest.Host{GPUs: 2, Kernels: fakeKernels, Globals: map[string][]byte{
		"total": buffer.Raw([]int32{7}),
		"steps": make([]byte, 16),
	}}})
	m.Run()
}

func serve(t *testing.T) *remotetest.Server { return remotetest.Serve(t, server.Config{}) }

// distinct gives each attribute that the fake leaves out a value of its own, so that a property in the wrong place shows.
type distinct struct{ *gputest.Host }

func (h distinct) Describe(ordinal int) (driver.Info, []int32, error) {
	info, attributes, err := h.Host.Describe(ordinal)
	for i, value := range attributes {
		if value == 0 {
			attributes[i] = int32(1000 + i)
		}
	}
	return info, attributes, err
}

func ints(f *gputest.Fake, p driver.Ptr, count int) []int32 {
	return buffer.As[int32](f.Bytes(p, 4*count))
}

// fakeKernels has the kernels of testdata/runtime/main.cu.
var fakeKernels = map[string]gputest.Kernel{
	"scale": {
		Params: []driver.Param{{Size: 8}, {Offset: 8, Size: 8}, {Offset: 16, Size: 4}, {Offset: 20, Size: 4}},
		Run: func(f *gputest.Fake, grid driver.Grid, params []byte, _ func(string) driver.Ptr) {
			p := buffer.As[struct {
				dst, src      driver.Ptr
				factor, count int32
			}](params)[0]
			count := min(int(p.count), grid.Blocks[0]*grid.Threads[0])
			dst := ints(f, p.dst, count)
			for i, x := range ints(f, p.src, count) {
				dst[i] = x * p.factor
			}
		},
	},
	"scale_through": {
		Params: []driver.Param{{Size: 1}, {Offset: 8, Size: 24}},
		Run: func(f *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
			p := buffer.As[struct {
				add  int8
				move struct {
					factor int8
					dst    driver.Ptr
					count  int16
				}
			}](params)[0]
			dst := ints(f, driver.Ptr(f.Word(p.move.dst).Load()), int(p.move.count))
			for i := range dst {
				dst[i] = dst[i]*int32(p.move.factor) + int32(p.add)
			}
		},
	},
	"advance": {Run: func(f *gputest.Fake, _ driver.Grid, _ []byte, global func(string) driver.Ptr) {
		steps := ints(f, global("steps"), 4)
		ints(f, global("total"), 1)[0] += steps[0] + steps[3]
	}},
	"nap": {
		Params: []driver.Param{{Size: 4}},
		Run: func(_ *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
			time.Sleep(time.Duration(buffer.As[int32](params)[0]) * time.Microsecond)
		},
	},
	"keep": {
		Params: []driver.Param{{Size: 8}, {Offset: 8, Size: 8}},
		Run: func(f *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
			copy(f.Bytes(buffer.As[driver.Ptr](params)[0], 8), params[8:])
		},
	},
	"converse": {
		Params: []driver.Param{{Size: 8}, {Offset: 8, Size: 8}, {Offset: 16, Size: 4}, {Offset: 20, Size: 4}},
		Run: func(f *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
			p := buffer.As[struct {
				turn, data    driver.Ptr
				count, rounds int32
			}](params)[0]
			turn, data := &ints(f, p.turn, 1)[0], ints(f, p.data, int(p.count))
			for question := int32(1); question < 2*p.rounds; question += 2 {
				for atomic.LoadInt32(turn) != question {
					time.Sleep(100 * time.Microsecond)
				}
				for i := range data {
					data[i] += question
				}
				atomic.StoreInt32(turn, question+1)
			}
		},
	},
	"await_flag": {
		Params: []driver.Param{{Size: 8}},
		Run: func(f *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
			for start := time.Now(); atomic.LoadInt32(&ints(f, buffer.As[driver.Ptr](params)[0], 1)[0]) == 0 && time.Since(start) < time.Minute; {
				time.Sleep(time.Millisecond)
			}
		},
	},
}
