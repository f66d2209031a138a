//go:build linux && !tutti_static

package remotegpu_test

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

// The tests run on the first GPU if there is one, and otherwise on a fake with these Go versions of testdata/kernels.cu.

//go:generate ../../scripts/ptx testdata/kernels.cu
var fake = &gputest.Host{
	Globals: map[string][]byte{"step": {7, 0, 0, 0, 0, 0, 0, 0}},
	Kernels: map[string]gputest.Kernel{
		"advance": {Params: []driver.Param{{Size: 8}, {Offset: 8, Size: 4}}, Run: func(f *gputest.Fake, _ driver.Grid, params []byte, global func(string) driver.Ptr) {
			times := uint64(buffer.As[uint32](params)[2])
			f.Word(buffer.As[driver.Ptr](params)[0]).Add(times * f.Word(global("step")).Load())
		}},
		"count": {Params: []driver.Param{{Size: 4}}, Run: func(_ *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
			for i := range buffer.As[int32](params)[0] {
				fmt.Printf("%40d\n", i)
			}
		}},
		"await": {Params: []driver.Param{{Size: 8}}, Run: func(f *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
			for start := time.Now(); f.Word(buffer.As[driver.Ptr](params)[0]).Load() == 0 && time.Since(start) < 2*time.Minute; {
				time.Sleep(time.Millisecond)
			}
		}},
	},
}

//go:embed testdata/kernels.ptx
var ptx []byte

func TestMain(m *testing.M) {
	remotetest.Work(gputest.Either{Fake: fake})
	m.Run()
}

// A user is a client with its first GPU, whose methods end the test on an error.
type user struct {
	*remotegpu.Device
	t      *testing.T
	client *remotegpu.Client
	module driver.Module
}

func serve(t *testing.T) *remotetest.Server { return remotetest.Serve(t, server.Config{}) }

func dial(t *testing.T, config remotegpu.Config, job string) *user {
	t.Helper()
	config.Job = job
	c, err := remotegpu.Dial(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	u := &user{t: t, client: c}
	u.Device, err = c.Device(0)
	u.must(err)
	return u
}

func (u *user) must(errs ...error) {
	if u.t.Helper(); errors.Join(errs...) != nil {
		u.t.Fatal(errors.Join(errs...))
	}
}

func (u *user) alloc(bytes int) driver.Ptr {
	u.t.Helper()
	p, err := u.Alloc(bytes)
	u.must(err)
	return p
}

func (u *user) stream() driver.Stream {
	s, err := u.NewStream(false)
	u.must(err)
	return s
}

func (u *user) event(timing bool) driver.Event {
	e, err := u.NewEvent(timing)
	u.must(err)
	return e
}

func (u *user) kernel(name string) driver.Function {
	u.t.Helper()
	if u.module == 0 {
		var err error
		u.module, err = u.Load(ptx)
		u.must(err)
	}
	f, err := u.Function(u.module, name)
	u.must(err)
	return f
}

func (u *user) launch(s driver.Stream, f driver.Function, params ...driver.Ptr) {
	u.t.Helper()
	u.must(u.Launch(s, f, driver.Grid{}, buffer.Raw(params)))
}

// expect checks the memory at p, after the work on s.
func (u *user) expect(s driver.Stream, p driver.Ptr, want []byte) {
	u.t.Helper()
	got := bytes.Repeat([]byte{0xEE}, len(want))
	u.must(u.Download(s, got, p))
	same(u.t, got, want)
}

func same(t *testing.T, got, want []byte) {
	t.Helper()
	for i := range want {
		if got[i] != want[i] {
			t.Fatalf("byte %d of %d is %#x, want %#x", i, len(want), got[i], want[i])
		}
	}
}

func word(v uint64) []byte { return buffer.Raw([]uint64{v}) }

func noise(n int) []byte {
	b := make([]byte, n)
	rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

// refused checks the code of err, and that it mentions something.
func refused(t *testing.T, err error, code int, mention string) {
	t.Helper()
	if e, ok := errors.AsType[*remotegpu.Error](err); !ok || e.Code != code || !strings.Contains(e.Text, mention) {
		t.Errorf("got the error %#v, want code %d and a mention of %q", err, code, mention)
	}
}

func second[T any](_ T, err error) error { return err }
