//go:build linux && !tutti_static

// Nccl-bootstrap hands NCCL's unique id to all workers through a store. They then all-reduce with NVIDIA's own
// library, and tutti carries none of that data.
//
//	tutti run -n 2 -- nccl-bootstrap -library /path/to/libnccl.so.2
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"slices"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/kvstore"
)

const count = 1 << 20 // elements

func main() {
	log.SetFlags(0)
	library := flag.String("library", "libnccl.so.2", "NVIDIA's NCCL, as a `file` or a name")
	flag.Parse()
	runtime.LockOSThread() // NCCL takes the GPU that is current on the calling thread
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		log.Fatal(err)
	}
	if err := run(ctx, c, *library); err != nil {
		c.Abort(err)
		log.Fatal(err)
	}
	if err := c.Close(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, c *tutti.Comm, library string) error {
	nccl, err := loadNCCL(library)
	if err != nil {
		return err
	}
	stream, err := chooseGPU(c)
	if err != nil {
		return err
	}
	id, err := shareID(ctx, c, nccl)
	if err != nil {
		return err
	}
	return allReduce(ctx, c, nccl, id, stream)
}

// shareID is all that NCCL needs of a job's launcher.
func shareID(ctx context.Context, c *tutti.Comm, nccl *library) (id uniqueID, err error) {
	st, err := kvstore.Open(ctx, c, kvstore.Config{})
	if err != nil {
		return id, err
	}
	defer func() { err = errors.Join(err, st.Close()) }()
	if c.Rank() == 0 {
		if err := nccl.check(nccl.getUniqueID(&id)); err != nil {
			return id, err
		}
		return id, st.Publish(ctx, "nccl id", id.Bytes[:])
	}
	blob, err := st.WaitFor(ctx, "nccl id")
	copy(id.Bytes[:], blob)
	return id, err
}

// chooseGPU gives the ranks of a host its GPUs in turn, and returns the default stream of this rank's.
func chooseGPU(c *tutti.Comm) (*cuda.Stream, error) {
	gpus, err := cuda.Count()
	if err != nil {
		return nil, err
	} else if gpus == 0 {
		return nil, errors.New("this host has no GPU")
	}
	if c.LocalSize() > gpus { // NCCL refuses ranks that share a GPU, unless it takes them for different hosts
		os.Setenv("NCCL_HOSTID", fmt.Sprint("rank-", c.Rank()))
		if c.LocalSize() == c.Size() && os.Getenv("NCCL_SOCKET_IFNAME") == "" {
			os.Setenv("NCCL_SOCKET_IFNAME", "lo")
		}
	}
	ordinal := c.LocalRank() % gpus
	device, err := cuda.Open(ordinal)
	if err != nil {
		return nil, err
	}
	return device.WrapStream(0), makeCurrent(ordinal)
}

func allReduce(ctx context.Context, c *tutti.Comm, nccl *library, id uniqueID, stream *cuda.Stream) error {
	values := slices.Repeat([]float32{float32(c.Rank() + 1)}, count)
	buffer, err := cuda.Alloc[float32](stream, count)
	if err != nil {
		return err
	}
	if err := cuda.Copy(ctx, buffer, tutti.Of(values)); err != nil {
		return err
	}
	var comm uintptr
	if err := nccl.check(nccl.commInitRank(&comm, int32(c.Size()), id, int32(c.Rank()))); err != nil {
		return err
	}
	if err := nccl.check(nccl.allReduce(cuda.Addr(buffer), cuda.Addr(buffer), count, ncclFloat32, ncclSum, comm, 0)); err != nil {
		return err
	}
	if err := cuda.Copy(ctx, tutti.Of(values), buffer); err != nil {
		return err
	}
	if want := float32(c.Size() * (c.Size() + 1) / 2); slices.Min(values) != want || slices.Max(values) != want {
		return fmt.Errorf("the sums are %v to %v, not %v", slices.Min(values), slices.Max(values), want)
	}
	var version int32
	nccl.getVersion(&version)
	fmt.Printf("rank %d of %d: NCCL %d.%d.%d has summed to %v\n", c.Rank(), c.Size(), version/10000, version/100%100, version%100, values[0])
	return errors.Join(nccl.check(nccl.commDestroy(comm)), cuda.Free(buffer))
}
