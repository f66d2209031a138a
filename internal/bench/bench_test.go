package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/elem"
)

// brief makes one call a batch, at a size below the pattern's period and at one above.
func brief(operation string) Config {
	return Config{
		Operation: operation, Min: new(Size(24)), Max: new(24 * KiB), Factor: 1024,
		Type: "float32", Op: "sum", Memory: "go", Batches: 1,
	}
}

// runLocal returns rank 0's rows and its error.
func runLocal(t *testing.T, ranks int, cfg Config, report *Report) (rows []Row, result error) {
	t.Helper()
	if report == nil {
		report = &Report{Out: io.Discard}
	}
	err := tutti.Local(t.Context(), ranks, func(ctx context.Context, c *tutti.Comm) error {
		if c.Rank() != 0 {
			return Run(ctx, c, cfg, &Report{})
		}
		result = Run(ctx, c, cfg, report)
		return nil
	})
	if err != nil {
		t.Fatal(err, result)
	}
	return report.Rows, result
}

func TestEveryOperationPassesItsCheck(t *testing.T) {
	for _, op := range operations {
		for _, ranks := range []int{2, 3} {
			for _, memory := range []string{"go", "alloc"} {
				t.Run(fmt.Sprintf("%s/%d/%s", op, ranks, memory), func(t *testing.T) {
					cfg := brief(op.name)
					cfg.Memory, cfg.Root, cfg.Fresh = memory, 1, ranks == 3
					rows, err := runLocal(t, ranks, cfg, nil)
					want := []int{24, 24 << 10}
					if op.empty {
						want = []int{0}
					}
					var got []int
					for _, row := range rows {
						got = append(got, row.Bytes)
					}
					if err != nil || !slices.Equal(got, want) {
						t.Errorf("got rows of %v bytes and error %v, want rows of %v", got, err, want)
					}
				})
			}
		}
	}
}

func TestOracleAgreesWithEveryReduction(t *testing.T) {
	err := tutti.Local(t.Context(), 3, func(ctx context.Context, c *tutti.Comm) error {
		for _, typ := range types {
			for _, op := range reductions {
				cfg := brief("all_reduce")
				cfg.Type, cfg.Op, cfg.Min = typ.String(), op.String(), cfg.Max
				if err := Run(ctx, c, cfg, &Report{Out: io.Discard}); err != nil {
					t.Errorf("%v %v: %v", typ, op, err)
				}
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

// faultyMemory flips a bit of every result on the last rank.
type faultyMemory struct {
	goMemory
	faulty bool
}

func (m *faultyMemory) Read(b tutti.Buffer, inspect func([]byte)) error {
	if data := bridge.View(b).Bytes(); m.faulty {
		data[len(data)-1] ^= 1
	}
	return m.goMemory.Read(b, inspect)
}

func TestOneWrongBitOnAnotherRankFailsTheRun(t *testing.T) {
	memories["faulty"] = func(c *tutti.Comm) (Memory, error) { return &faultyMemory{faulty: c.Rank() == 1}, nil }
	defer delete(memories, "faulty")
	for _, op := range operations {
		if op.empty {
			continue
		}
		cfg := brief(op.name)
		cfg.Memory = "faulty"
		if op.onlyRoot {
			cfg.Root = 1
		}
		var out bytes.Buffer
		rows, err := runLocal(t, 2, cfg, &Report{Out: &out})
		if err == nil || !strings.Contains(err.Error(), "wrong values") || !strings.Contains(out.String(), "FAILED") {
			t.Errorf("%s: got error %v after\n%s", op, err, &out)
		}
		for _, row := range rows {
			for _, r := range row.results() {
				if r.Wrong != 2 { // one while calibrating, one in the batch
					t.Errorf("%s of %d bytes: %d wrong, want 2", op, row.Bytes, r.Wrong)
				}
			}
		}
	}
}

func TestBrokenCallsShow(t *testing.T) {
	const count = 3000
	for name, call := range map[string]func(context.Context, *Workload) error{
		"nothing": func(context.Context, *Workload) error { return nil },
		"only once": func(ctx context.Context, w *Workload) error {
			if w.phase > 1 {
				return nil
			}
			return w.comm.AllReduce(ctx, w.dst, w.src, w.op)
		},
		"another reduction": func(ctx context.Context, w *Workload) error { return w.comm.AllReduce(ctx, w.dst, w.src, tutti.Max) },
		"shifted": func(ctx context.Context, w *Workload) error {
			return w.comm.AllReduce(ctx, w.dst.Slice(0, count-1024), w.src.Slice(1024, count), w.op)
		},
	} {
		err := tutti.Local(t.Context(), 2, func(ctx context.Context, c *tutti.Comm) error {
			cfg := brief("all_reduce")
			cfg.Fresh = true
			w, err := NewWorkload(c, &goMemory{}, cfg, 4*count, false)
			if err != nil {
				return err
			}
			w.replaceCall(call)
			b, err := w.Batch(ctx, 1)
			if b.Wrong < count*9/10 {
				t.Errorf("%s: only %d of %d values count as wrong", name, b.Wrong, count)
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
}

func TestJSONHasTheBandwidthsOfNCCLTests(t *testing.T) {
	for operation, factor := range map[string]float64{
		"all_reduce": 1.5, "all_gather": .75, "reduce_scatter": .75, "alltoall": .75, "gather": .75, "scatter": .75,
		"broadcast": 1, "reduce": 1, "sendrecv": 1, "pingpong": 1,
	} {
		cfg := brief(operation)
		cfg.Min = cfg.Max
		var out bytes.Buffer
		if _, err := runLocal(t, 4, cfg, &Report{Out: &out, JSON: true}); err != nil {
			t.Fatal(err)
		}
		var row map[string]any
		if err := json.Unmarshal(out.Bytes(), &row); err != nil {
			t.Fatalf("%v in %s", err, &out)
		}
		algBW := 24576 / row["time_us"].(float64) / 1000
		if row["operation"] != operation || row["ranks"] != 4.0 || row["bytes"] != 24576.0 || row["wrong"] != 0.0 || row["transport"] == "" ||
			math.Abs(row["algbw_gbs"].(float64)/algBW-1) > 1e-9 || math.Abs(row["busbw_gbs"].(float64)/algBW-factor) > 1e-9 {
			t.Errorf("want a bus factor of %v, got %s", factor, &out)
		}
	}
}

func TestCalibrationOutlastsAStall(t *testing.T) {
	for _, stall := range []time.Duration{8 * time.Millisecond, 100 * time.Millisecond} {
		left := stall
		calls, err := Calibrate(10*time.Millisecond, func(calls int) (Batch, error) {
			b := Batch{Wall: time.Duration(calls)*time.Microsecond + left}
			left = 0
			return b, nil
		})
		if calls != 10000 || err != nil {
			t.Errorf("after a stall of %v: got %d calls and the error %v, want 10000", stall, calls, err)
		}
	}
}

func TestCalibrationSeesThroughASlowStart(t *testing.T) {
	calls, err := Calibrate(10*time.Millisecond, func(calls int) (Batch, error) {
		return Batch{Wall: time.Duration(calls)*time.Microsecond + 5*time.Millisecond}, nil
	})
	if calls < 5000 || calls > 10000 || err != nil {
		t.Errorf("got %d calls and the error %v, want 5000 to 10000", calls, err)
	}
}

func TestNarrowRoundsToEven(t *testing.T) {
	for f, want := range map[float32]uint64{1: 0x3F80, 257: 0x4380, 259: 0x4382, 257.5: 0x4381} {
		if got := narrow(elem.BFloat16, f); got != want {
			t.Errorf("bfloat16 of %v is %#x, want %#x", f, got, want)
		}
	}
}

func TestSizes(t *testing.T) {
	for text, want := range map[string]Size{"0": 0, "8": 8, "64K": 65536, "1m": MiB, "1.5G": 1536 * MiB, "2 MiB": 2 * MiB, "4KB": 4096, "8B": 8} {
		var got Size
		if err := got.UnmarshalText([]byte(text)); err != nil || got != want {
			t.Errorf("%q reads as %d (%v), want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "-1", "K", "1X", "0.5", "1e3", "2T", "99999999999999999999999"} {
		if err := new(Size).UnmarshalText([]byte(text)); err == nil {
			t.Errorf("%q reads as a size", text)
		}
	}
	for _, c := range []struct {
		cfg  Config
		want []Size
	}{
		{Config{}, []Size{8, 16, 32}},
		{Config{Min: new(Size(0)), Max: new(Size(5))}, []Size{0, 1, 2, 4}},
		{Config{Min: new(GiB)}, []Size{GiB}},
		{Config{Max: new(Size(4))}, []Size{4}},
		{Config{Factor: math.MaxInt}, []Size{8}},
	} {
		if got := c.cfg.sizes(8, 32, 2); !slices.Equal(got, c.want) {
			t.Errorf("%+v gives %v, want %v", c.cfg, got, c.want)
		}
	}
}
