package table

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tutti/tutti/internal/kv/optimizer"
)

var long = flag.Bool("long", false, "fill a table with ten million rows")

// A model is a table written down plainly.
type model struct {
	Config
	rows  map[uint64]float32
	times map[uint64]int
	idle  map[uint64]int
}

func (m *model) value(id uint64) float32 {
	value, ok := m.rows[id]
	if !ok {
		row := make([]float32, 1)
		m.first(row, id)
		return row[0]
	}
	return value
}

func (m *model) push(ids []uint64) {
	times := map[uint64]int{}
	for _, id := range ids {
		times[id]++
	}
	for id := range m.idle {
		m.idle[id]++
	}
	for id, n := range times {
		if m.idle[id], m.times[id] = 0, m.times[id]+n; m.times[id] >= m.Admit {
			m.rows[id] = m.value(id) - float32(n)
		}
	}
	for id, idle := range m.idle {
		if m.Evict > 0 && idle >= m.Evict {
			delete(m.rows, id)
			delete(m.times, id)
			delete(m.idle, id)
		}
	}
}

// copied returns a table with the same entries, as a checkpoint makes one.
func copied(t *rapid.T, old *Table) *Table {
	defer old.Free()
	table := New(old.config, old.optimizer)
	table.Resume(old.Pushes())
	for _, candidates := range []bool{false, true} {
		for e := range old.Entries(candidates) {
			if err := table.Put(e, candidates); err != nil {
				t.Fatal(err)
			}
		}
	}
	return table
}

func TestATableAgreesWithItsModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		config := Config{Width: 1, Uniform: 1, Admit: rapid.IntRange(0, 4).Draw(t, "admit"), Evict: rapid.IntRange(0, 9).Draw(t, "evict")}
		table, m := New(config, optimizer.New(optimizer.SGD, 1)), model{config, map[uint64]float32{}, map[uint64]int{}, map[uint64]int{}}
		table.Resume(math.MaxUint32 - 5) // the stamps wrap around
		defer func() { table.Free() }()
		someIDs := rapid.SliceOfN(rapid.Uint64Range(0, 12), 0, 8)
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				ids := someIDs.Draw(t, "ids")
				m.push(ids)
				if err := table.Push(1, Batch{ids, slices.Repeat([]float32{1}, len(ids))}); err != nil {
					t.Fatal(err)
				}
			},
			"pull": func(t *rapid.T) {
				ids := someIDs.Draw(t, "ids")
				got := make([]float32, len(ids))
				if err := table.Pull(got, ids, rapid.Bool().Draw(t, "create")); err != nil {
					t.Fatal(err)
				}
				for i, id := range ids {
					if got[i] != m.value(id) {
						t.Fatalf("id %d is %v, want %v", id, got[i], m.value(id))
					}
				}
			},
			"copy": func(t *rapid.T) { table = copied(t, table) },
		})
	})
}

func TestFirstValues(t *testing.T) {
	for _, c := range []struct {
		config    Config
		deviation float64
		row7      string // checkpoints leave out rows that were never made, so these must not change
	}{
		{Config{Width: 3, Seed: 1, Uniform: 3}, math.Sqrt(3), "[1.78790 1.91670 0.05998]"},
		{Config{Width: 3, Seed: 1, Normal: 2}, 2, "[0.56789 -1.21772 -2.29026]"},
	} {
		const n = 30_000
		var sum, squares float64
		row := make([]float32, 3)
		for id := range uint64(n / 3) {
			c.config.first(row, id)
			for _, x := range row {
				sum, squares = sum+float64(x), squares+float64(x*x)
			}
			if got := fmt.Sprintf("%.5f", row); id == 7 && got != c.row7 {
				t.Errorf("%+v: row 7 is %s", c.config, got)
			}
		}
		if math.Abs(sum/n) > 0.05 || math.Abs(math.Sqrt(squares/n)-c.deviation) > 0.05 {
			t.Errorf("%+v has the mean %v and the deviation %v", c.config, sum/n, math.Sqrt(squares/n))
		}
	}
}

// fill makes the rows from one number up to another, and pushes each its number.
func fill(table *Table, from, to int) error {
	b := Batch{make([]uint64, 4096), make([]float32, 4096*table.config.Width)}
	for ; from < to; from += len(b.IDs) {
		b.IDs = b.IDs[:min(len(b.IDs), to-from)]
		for i := range b.IDs {
			b.IDs[i], b.Rows[i*table.config.Width] = uint64(from+i)<<20, float32(from+i)
		}
		if table.config.Limit > 0 {
			room, err := table.Promise(b.IDs)
			if table.Release(room); err != nil {
				return err
			}
		}
		if err := table.Push(-1, b); err != nil {
			return err
		}
	}
	return nil
}

func TestEvictionMakesRoomWithinTheLimit(t *testing.T) {
	const limit = 2 << 20
	for evict, want := range map[int]error{0: ErrFull, 4: nil} {
		table := New(Config{Width: 16, Limit: limit, Evict: evict}, optimizer.New(optimizer.SGD, 1))
		defer table.Free()
		err := fill(table, 0, 200_000)
		if rows, bytes := table.Usage(); !errors.Is(err, want) || bytes > limit || rows < 3*4096 {
			t.Errorf("with Evict %d there are %d rows in %d bytes, and %v", evict, rows, bytes, err)
		}
	}
	if err := CheckRoom(1 << 60); runtime.GOOS == "linux" && !errors.Is(err, ErrFull) {
		t.Errorf("an exbibyte gives %v", err)
	}
}

func TestPromisesStayWithinTheLimitTogether(t *testing.T) {
	const limit = 1 << 20
	table := New(Config{Width: 16, Limit: limit}, optimizer.New(optimizer.SGD, 1))
	defer table.Free()
	ids := make([]uint64, 8000) // over half of what fits
	for i := range ids {
		ids[i] = uint64(i)
	}
	first, err := table.Promise(ids)
	if _, second := table.Promise(ids); err != nil || !errors.Is(second, ErrFull) {
		t.Errorf("two promises give %v and %v", err, second)
	}
	if _, n := table.Advance(1e6, 4); n == 0 || n*64*4 > limit/advancePart {
		t.Errorf("one of 4 callers gets room for %d ids in advance", n)
	}
	table.Release(first)
	if _, err := table.Promise(ids); err != nil {
		t.Errorf("after a release: %v", err)
	}
}

func resident(t *testing.T) (bytes int) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		t.Skip("the system does not tell a process's memory")
	}
	_, line, _ := strings.Cut(string(status), "VmRSS:")
	fmt.Sscan(line, &bytes)
	return bytes << 10
}

// userTime leaves out the making of pages. In a virtual machine that costs several times more if the host has taken them back.
func userTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // its arguments are right
	return time.Duration(usage.Utime.Nano())
}

func TestRowsTakeLittleMoreThanTheirSizeAndNoneOfTheHeap(t *testing.T) {
	if testing.Short() {
		t.Skip("the race detector's memory would count")
	}
	sizes := []int{1e6}
	if *long {
		sizes = append(sizes, 2e6, 5e6, 10e6)
	}
	for _, rows := range sizes {
		table := New(Config{Width: 16}, optimizer.New(optimizer.SGD, 1))
		var heap [2]runtime.MemStats
		runtime.ReadMemStats(&heap[0])
		before, start, cpu := resident(t), time.Now(), userTime()
		if err := fill(table, 0, rows); err != nil {
			t.Fatal(err)
		}
		took, own, ratio := time.Since(start), userTime()-cpu, float64(resident(t)-before)/float64(rows*64)
		runtime.ReadMemStats(&heap[1])
		t.Logf("%d rows take %.2f times their size, and %v each; %v outside the kernel", rows, ratio, took/time.Duration(rows), own/time.Duration(rows))
		if ratio > 1.5 {
			t.Fail()
		}
		if allocated := heap[1].TotalAlloc - heap[0].TotalAlloc; allocated > uint64(rows)*8 {
			t.Errorf("%d rows have taken %d bytes of the heap", rows, allocated)
		}
		ids, got := make([]uint64, 1000), make([]float32, 16*1000)
		for i := range ids {
			ids[i] = uint64(i*(rows/1000)) << 20
		}
		if err := table.Pull(got, ids, false); err != nil {
			t.Fatal(err)
		}
		for i, id := range ids {
			if got[16*i] != float32(id>>20) {
				t.Fatalf("row %d is %v", id>>20, got[16*i])
			}
		}
		table.Free()
	}
}

func BenchmarkRows(b *testing.B) {
	const rows = 1 << 20
	table := New(Config{Width: 16}, optimizer.New(optimizer.SGD, 1))
	defer table.Free()
	if err := fill(table, 0, rows); err != nil {
		b.Fatal(err)
	}
	batch, visits := Batch{make([]uint64, 4096), make([]float32, 4096*16)}, uint64(0)
	for name, call := range map[string]func() error{
		"pull": func() error { return table.Pull(batch.Rows, batch.IDs, true) },
		"push": func() error { return table.Push(0, batch) },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				for i := range batch.IDs {
					visits++
					batch.IDs[i] = Mix(visits) % rows << 20
				}
				if err := call(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
