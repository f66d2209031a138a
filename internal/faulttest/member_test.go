package faulttest

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/elastic"
)

// memberVariable makes the test binary a member of an elastic job.
const memberVariable = "FAULT_RANK_TRAINS"

// A model is trained with integers, so that the order of a sum does not matter, and each bit of its past does.
type model struct {
	Step    int64
	Weights [10_000]uint32
}

func (m *model) addGradient(sum []uint32, id int) {
	for i, w := range m.Weights {
		sum[i] += (w ^ uint32(i)) * uint32(2*id+3)
	}
}

func (m *model) update(sum []uint32) (checksum uint32) {
	for i, g := range sum {
		m.Weights[i] = m.Weights[i]*31 + g>>7 + uint32(m.Step)
	}
	m.Step++
	raw, _ := binary.Append(nil, binary.LittleEndian, m.Weights[:])
	return crc32.ChecksumIEEE(raw)
}

// Save and Load take some time, and say that they have begun, so that a fault can hit them.
func (m *model) Save(w io.Writer) error {
	progress{Sharing: true}.say()
	err := binary.Write(w, binary.LittleEndian, m.Step)
	for part := range slices.Chunk(m.Weights[:], 3000) {
		time.Sleep(2 * time.Millisecond)
		err = cmp.Or(err, binary.Write(w, binary.LittleEndian, part))
	}
	return err
}

func (m *model) Load(r io.Reader) error {
	progress{Sharing: true}.say()
	*m = model{}
	return binary.Read(r, binary.LittleEndian, m)
}

// A progress is a line that a member prints: after a step, or when it begins to send or receive the state.
type progress struct {
	Sharing  bool
	Step     int64
	ID       int
	IDs      []int // of those that took part
	Checksum uint32
	Held     int // descriptors and goroutines
}

func (p progress) say() {
	line, _ := json.Marshal(p)
	fmt.Printf("%s\n", line)
}

// train takes steps until SIGTERM.
func train(ctx context.Context) error {
	told, stop := signal.NotifyContext(ctx, syscall.SIGTERM)
	defer stop()
	m := new(model)
	if os.Getenv("RANK") != "0" {
		m.Weights[0] = 1 // which must not count
	}
	run, err := elastic.Join(ctx, m)
	if err != nil {
		return err
	}
	defer run.Close()
	defer context.AfterFunc(told, run.Leave)()

	sum := make([]uint32, len(m.Weights))
	for err == nil {
		time.Sleep(5 * time.Millisecond)
		p := progress{Step: m.Step}
		err = run.Do(ctx, func(c *tutti.Comm) error {
			p.ID, p.IDs = c.ID(c.Rank()), make([]int, c.Size())
			for rank := range p.IDs {
				p.IDs[rank] = c.ID(rank)
			}
			clear(sum)
			m.addGradient(sum, p.ID)
			for part := range slices.Chunk(sum, 9000) {
				c.Go(ctx, func(ctx context.Context) error { return c.AllReduce(ctx, tutti.Of(part), tutti.Of(part), tutti.Sum) })
			}
			return nil
		})
		if err == nil {
			descriptors, _ := os.ReadDir("/proc/self/fd")
			p.Checksum, p.Held = m.update(sum), len(descriptors)+runtime.NumGoroutine()
			p.say()
			err = run.Next(ctx)
		}
	}
	if errors.Is(err, elastic.ErrLeft) {
		return nil
	}
	return err
}
