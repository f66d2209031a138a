//go:build linux && !tutti_static

package cuda_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/testenv"
)

// The tests run on the first GPU if there is one, and otherwise on a fake.

func TestMain(m *testing.M) {
	workForServer()
	if !gputest.Real() && !remotegpu.Wanted() { // for the examples
		if err := devices.Adopt(&gputest.Fake{}); err != nil {
			log.Fatal(err)
		}
	}
	m.Run()
}

// A layout says where the ranks of a test run.
type layout struct {
	name      string
	processes []int // of each rank; all zero is goroutines of the test's own process
	gpus      []int // of each rank, which the one GPU poses as; nil for no pose
	isolated  bool  // those GPUs have no peer access
	island    int   // or only within runs of so many
	astray    bool  // between GPUs 0 and 1, peer access is granted and moves nothing
	pieces    int   // the bytes of a staging buffer; zero for the usual
	transport string
	env       []string // of its processes
	hosts     []int    // of each process, in a testenv.Cluster; nil for this one
	servers   []int    // of each process, from 1, or 0 for a GPU of its own; nil for no servers
	roomy     bool     // it has processes of its own, with as many hardware queues as CUDA allows
	options   []tutti.Option
	lastWords map[int]string // a pattern for each process that tutti is to end
}

var (
	alone        = layout{name: "alone", processes: []int{0}}
	goroutines   = layout{name: "goroutines", processes: []int{0, 0, 0}}
	twoProcesses = layout{name: "2processes", processes: []int{0, 1}}
	processes    = layout{name: "4processes", processes: []int{0, 1, 2, 3}}
	mixed        = layout{name: "mixed", processes: []int{0, 1, 1}}
	peers        = layout{name: "peers", processes: []int{0, 1, 2}, gpus: []int{0, 1, 1}}
	distinct     = layout{name: "3gpus", processes: []int{0, 1, 2}, gpus: []int{0, 1, 2}}
	localPeers   = layout{name: "goroutine-peers", processes: []int{0, 0, 0}, gpus: []int{0, 1, 2}}
	teams        = layout{name: "teams", processes: []int{0, 1, 2, 3}, gpus: []int{0, 0, 1, 1}, isolated: true}
	localTeams   = layout{name: "goroutine-teams", processes: []int{0, 0, 0}, gpus: []int{0, 1, 0}, isolated: true}
	hosts        = layout{name: "hosts", processes: []int{0, 1}, transport: "tcp"}
	localHosts   = layout{name: "goroutine-hosts", processes: []int{0, 0, 0}, transport: "tcp"}

	layouts = []layout{alone, goroutines, twoProcesses, processes, mixed, peers, localPeers, teams, localTeams, hosts, localHosts, distinct}
)

// inRankOrder reports whether floats are summed from rank 0 upwards.
func (l layout) inRankOrder() bool {
	return len(l.processes) <= 2 || !l.isolated && !l.astray && l.transport == "" && l.hosts == nil && l.oneServer() || os.Getenv("TUTTI_REPRODUCIBLE") != ""
}

// kernelsMeet reports whether ranks of one process pose as a GPU each, and so need hardware queues of their own.
func (l layout) kernelsMeet() bool {
	return l.gpus != nil && len(l.gpus) == slices.Max(l.gpus)+1 && len(l.processes) > slices.Max(l.processes)+1
}

// A rank is what a test has on one rank.
type rank struct {
	*testing.T
	*tutti.Comm
	layout
	ctx    context.Context
	driver driver.Driver // of device, without a pose
	device *cuda.Device
	stream *cuda.Stream
}

// brief reports whether tests are cut short. They never are on a GPU, where -short only leaves the longest out.
func brief() bool { return testing.Short() && !gputest.Real() }

// oneQueue is how a test's fake GPU orders its streams; see gputest.Fake.
type oneQueue bool

// run runs body on every rank of each layout.
func run(t *testing.T, layouts []layout, fake oneQueue, body func(r *rank)) {
	for i, l := range layouts {
		if brief() && i%2 == 0 && len(layouts) > 2 {
			continue
		}
		fake := fake
		if l.kernelsMeet() {
			l.roomy, fake = gputest.Real(), false
		}
		t.Run(l.name, func(t *testing.T) {
			if process := os.Getenv("TEST_PROCESS"); process != "" || slices.Max(l.processes) == 0 && !l.roomy {
				n, _ := strconv.Atoi(process)
				runRanks(t, l, n, fake, body)
			} else {
				runProcesses(t, l)
			}
		})
	}
}

// runKernels is run for ranks whose kernels wait for each other. On a GPU their streams must not share a hardware
// queue, and ranks of one process have more than the usual eight. Such a process is slow to start.
func runKernels(t *testing.T, layouts []layout, body func(r *rank)) {
	layouts = slices.Clone(layouts)
	for i, l := range layouts {
		layouts[i].roomy = gputest.Real() && len(l.processes) > slices.Max(l.processes)+1
	}
	run(t, layouts, oneQueue(false), body)
}

// victimStatus is the exit status of a process that dies as part of its test.
const victimStatus = 42

func runProcesses(t *testing.T, l layout) {
	var pattern []string
	for part := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(part)+"$")
	}
	addr := "host0:20000" // nothing else runs there
	if l.hosts == nil {
		addr = freeAddress(t)
	}
	env := append(os.Environ(), "TEST_ADDR="+addr, "TEST_DIR="+t.TempDir())
	if env = append(env, l.env...); l.roomy {
		env = append(env, "CUDA_DEVICE_MAX_CONNECTIONS=32")
	}
	var children sync.WaitGroup
	serverEnv := startServers(t, l)
	for process := range slices.Max(l.processes) + 1 {
		child := exec.Command(os.Args[0], "-test.run="+strings.Join(pattern, "/"), "-test.timeout="+patience().String(),
			"-test.short="+strconv.FormatBool(testing.Short()))
		if l.hosts != nil {
			child = testenv.On(t, l.hosts[process], child.Args[0], child.Args[1:]...)
		}
		child.Env = append(slices.Clip(env), "TEST_PROCESS="+strconv.Itoa(process), "GORACE=atexit_sleep_ms=0")
		child.Env = append(child.Env, serverEnv[process]...)
		children.Go(func() {
			out, err := child.CombinedOutput()
			if want := l.lastWords[process]; want != "" {
				if err == nil || !regexp.MustCompile(want).Match(out) || bytes.Contains(out, []byte("_test.go")) {
					t.Errorf("process %d ended with %v, and was to say %q:\n%s", process, err, want, out)
				}
			} else if err != nil && child.ProcessState.ExitCode() != victimStatus {
				t.Errorf("process %d: %v\n%s", process, err, out)
			}
		})
	}
	children.Wait()
}

// patience is how long a job may take.
func patience() time.Duration {
	if d, err := time.ParseDuration(os.Getenv("TEST_PATIENCE")); err == nil {
		return d
	}
	return 3 * time.Minute
}

// freeAddress holds a port for rank 0 with a socket that does not listen.
func freeAddress(t *testing.T) string {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unix.Close(fd) })
	bindErr := unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	bound, err := unix.Getsockname(fd)
	if err = errors.Join(bindErr, err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)); err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("127.0.0.1:%d", bound.(*unix.SockaddrInet4).Port)
}

// runRanks runs the ranks of one process.
func runRanks(t *testing.T, l layout, process int, fake oneQueue, body func(r *rank)) {
	ctx, cancel := context.WithTimeout(t.Context(), patience())
	defer cancel()
	drv, devices := openDevices(t, l, fake)
	options := append([]tutti.Option{tutti.WithToken("test")}, l.options...)
	if l.transport != "" {
		options = append(options, tutti.WithTransport(l.transport))
	}
	runRank := func(ctx context.Context, c *tutti.Comm) error {
		r := &rank{T: t, Comm: c, layout: l, ctx: ctx, driver: drv, device: devices[0]}
		if l.gpus != nil {
			r.device = devices[l.gpus[c.Rank()]]
		}
		r.stream = r.newStream()
		body(r)
		return errors.Join(r.stream.Close(), r.Comm.Close())
	}
	if slices.Max(l.processes) == 0 {
		if err := tutti.Local(ctx, len(l.processes), runRank, options...); err != nil {
			t.Error(err)
		}
		return
	}
	var ranks sync.WaitGroup
	for n, p := range l.processes {
		if p != process {
			continue
		}
		ranks.Go(func() {
			c, err := tutti.Join(ctx, append(slices.Clip(options), tutti.WithRank(n, len(l.processes)), tutti.WithAddr(os.Getenv("TEST_ADDR")))...)
			if err == nil {
				defer c.Abort(errors.New("the test has ended"))
				err = runRank(ctx, c)
			}
			if err != nil {
				t.Errorf("rank %d: %v", n, err)
			}
		})
	}
	ranks.Wait()
}

var realDriver = sync.OnceValues(func() (driver.Driver, error) { return driver.Open(0) })

func openDevices(t *testing.T, l layout, fake oneQueue) (drv driver.Driver, devices []*cuda.Device) {
	if remotegpu.Wanted() {
		return openServed(t, l)
	}
	drv = &gputest.Fake{OneQueue: bool(fake)}
	if gputest.Real() {
		var err error
		if drv, err = realDriver(); err != nil {
			t.Fatal(err)
		}
	}
	dir := os.Getenv("TEST_DIR")
	if dir == "" {
		dir = t.TempDir()
	}
	for number := range slices.Max(append([]int{0}, l.gpus...)) + 1 {
		posed := drv
		if l.gpus != nil {
			posed = l.pose(drv, number, dir)
		}
		d, err := gpu.NewDevice(posed)
		if err != nil {
			t.Fatal(err)
		}
		d.StagingBytes = cmp.Or(l.pieces, d.StagingBytes)
		devices = append(devices, cuda.DeviceOn(d))
	}
	return drv, devices
}

func (l layout) pose(drv driver.Driver, number int, dir string) gputest.Pose {
	pose := gputest.Pose{Driver: drv, Number: number, Isolated: l.isolated, Island: l.island, Dir: dir}
	if l.astray && number == 0 {
		pose.Astray = []int{1}
	}
	return pose
}

// must ends the rank on an error.
func (r *rank) must(err error) {
	if r.Helper(); err != nil {
		r.Fatalf("rank %d: %v", r.Rank(), err)
	}
}

func (r *rank) handle() driver.Stream { return cuda.Inner(r.stream).Handle }

func (r *rank) newStream() *cuda.Stream {
	s, err := r.device.NewStream()
	r.must(err)
	return s
}

// on moves the rank to another driver, before its first call.
func (r *rank) on(drv driver.Driver) {
	device, err := gpu.NewDevice(drv)
	r.must(err)
	r.device = cuda.DeviceOn(device)
	r.stream = r.newStream()
}

// apart runs body on a communicator of its own, which may fail.
func (r *rank) apart(body func(r *rank)) {
	c, err := r.Split(r.ctx, 0, 0)
	r.must(err)
	own := *r
	own.Comm, own.stream = c, r.newStream()
	body(&own)
	_ = own.stream.Close()
	_ = c.Close()
	r.must(r.Barrier(r.ctx))
}

// upload returns new GPU memory that holds values.
func upload[T tutti.Element](r *rank, values ...T) tutti.Buffer {
	r.Helper()
	b, err := cuda.Alloc[T](r.stream, len(values))
	r.must(err)
	r.must(cuda.Copy(r.ctx, b, tutti.Of(values)))
	return b
}

func download[T tutti.Element](r *rank, b tutti.Buffer) []T {
	r.Helper()
	values := make([]T, b.Len())
	r.must(cuda.Copy(r.ctx, tutti.Of(values), b))
	return values
}

// expect checks the contents of b.
func expect[T tutti.Element](r *rank, what string, b tutti.Buffer, want ...T) {
	r.Helper()
	got := download[T](r, b)
	for i := range want {
		if got[i] != want[i] {
			r.Errorf("rank %d: %s: element %d of %d is %v, want %v", r.Rank(), what, i, len(want), got[i], want[i])
			return
		}
	}
}

// view returns count elements of any type at a byte offset in b.
func (r *rank) view(b tutti.Buffer, offset, count int, t elem.Type) tutti.Buffer {
	v, err := r.stream.Wrap(cuda.Addr(b)+uintptr(offset), count, tutti.Type(t))
	r.must(err)
	return v
}

// isAllocated asks the driver itself, to which a free that is put off has not come.
func (r *rank) isAllocated(b tutti.Buffer) bool {
	in, err := r.driver.Find(cuda.Addr(b))
	r.must(err)
	return in.ID != 0
}

func (r *rank) kernel(name string) *cuda.Kernel {
	m, err := r.device.Load(gputest.PTX)
	r.must(err)
	k, err := m.Kernel(name)
	r.must(err)
	return k
}

// refused checks that err mentions something.
func (r *rank) refused(err error, mention string) {
	if r.Helper(); err == nil || !strings.Contains(err.Error(), mention) || strings.Count(err.Error(), "tutti:") != 1 {
		r.Errorf("rank %d: got the error %v, want one that mentions %q", r.Rank(), err, mention)
	}
}

func filled[T any](n int, value func(i int) T) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = value(i)
	}
	return values
}
