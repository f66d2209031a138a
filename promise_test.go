package tutti_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// keepsPromises reduces floats with the forced algorithm, and checks that
//
//  1. all ranks get the same bits, and the same again from other memory,
//  2. 16-bit floats are rounded once,
//  3. a reproducible job gets the bits of the plain loop.
func keepsPromises(ctx context.Context, c *tutti.Comm, forced plan.Algorithm, reproducible bool) error {
	used := false
	for _, name := range []string{"AllReduce", "Reduce", "ReduceScatter"} {
		for seed, call := range []modelCall{
			{Type: elem.Float16, Op: tutti.Sum, Count: 100},
			{Type: elem.BFloat16, Op: tutti.Avg, Count: 3000},
			{Type: elem.Float32, Op: tutti.Sum, Count: 20_000},
			{Type: elem.BFloat16, Op: tutti.Sum, Count: 200_000},
		} {
			if call.Name, call.Seed = name, seed; testing.Short() && call.Count > 100_000 {
				continue
			}
			if err := (modelView{call, c.Rank(), c.Size(), reproducible}).check(ctx, c); err != nil {
				return fmt.Errorf("%+v: %w", call, err)
			}
			used = used || bridge.Engine(c).LastAlgorithm() == forced
		}
	}
	for _, name := range []string{"Barrier", "AllGather"} { // some algorithms reduce nothing
		if err := (modelView{modelCall{Name: name, Type: elem.Int32, Count: 100}, c.Rank(), c.Size(), false}).check(ctx, c); err != nil {
			return err
		}
		used = used || bridge.Engine(c).LastAlgorithm() == forced
	}
	if !used && !reproducible {
		return fmt.Errorf("%s never ran", forced)
	}
	return sameBitsEverywhere(ctx, c)
}

func sameBitsEverywhere(ctx context.Context, c *tutti.Comm) error {
	const count = 50_000
	src := make([]float32, count)
	for i := range src {
		src[i] = float32(floatValue(elem.Float32, modelInput(elem.Float32, tutti.Sum, true, scramble(c.Rank(), i))))
	}
	first, rankZeros := make([]byte, 4*count), make([]byte, 4*count)
	again, err := tutti.Alloc[float32](c, count)
	if err != nil {
		return err
	}
	defer c.Free(tutti.Of(again))
	copy(again, src)
	floats := func(b []byte) tutti.Buffer { return tutti.OfBytes(b, tutti.TypeOf[float32]()) }
	if err := errors.Join(
		c.AllReduce(ctx, floats(first), tutti.Of(src), tutti.Sum),
		c.AllReduce(ctx, tutti.Of(again), tutti.Of(again), tutti.Sum),
	); err != nil {
		return err
	}
	copy(rankZeros, first)
	if err := c.Broadcast(ctx, floats(rankZeros), 0); err != nil {
		return err
	}
	second, err := binary.Append(nil, binary.LittleEndian, again)
	if err != nil || !bytes.Equal(first, rankZeros) || !bytes.Equal(first, second) {
		return errors.Join(err, fmt.Errorf("the bits equal rank 0's: %t; they come again: %t", bytes.Equal(first, rankZeros), bytes.Equal(first, second)))
	}
	return nil
}

// eachForcing calls run with each algorithm forced, in a job that is reproducible and one that is not.
func eachForcing(t *testing.T, algorithms []plan.Algorithm, run func(forced plan.Algorithm, reproducible bool)) {
	for _, algorithm := range algorithms {
		for reproducible := range 2 {
			t.Setenv("TUTTI_ALGORITHM", string(algorithm))
			t.Setenv("TUTTI_REPRODUCIBLE", strconv.Itoa(reproducible))
			run(algorithm, reproducible == 1)
		}
	}
}

func TestEachAlgorithmKeepsThePromises(t *testing.T) {
	turn := 0
	eachForcing(t, flatAlgorithms(), func(forced plan.Algorithm, reproducible bool) {
		turn++
		transport := []string{"shm", "tcp"}[turn/2%2]
		if testing.Short() && reproducible && forced != plan.Chain {
			return
		}
		t.Run(fmt.Sprintf("%s/%s/reproducible=%t", forced, transport, reproducible), func(t *testing.T) {
			onRanks(t, 5, func(ctx context.Context, c *tutti.Comm) error {
				return keepsPromises(ctx, c, forced, reproducible)
			}, tutti.WithTransport(transport))
		})
	})
}

// The two-level algorithms need hosts that have several ranks each.
func TestTwoLevelAlgorithmsOnRealHosts(t *testing.T) {
	onHosts(t, 3, func(host int) { runRanksOfHost(t, []int{0, 0, 1, 1, 1, 2, 0, 2}, host) })
}

func runRanksOfHost(t *testing.T, hosts []int, host int) {
	flat, jobs := flatAlgorithms(), 0
	twoLevel := slices.DeleteFunc(plan.Algorithms(), func(a plan.Algorithm) bool { return slices.Contains(flat, a) })
	eachForcing(t, twoLevel, func(forced plan.Algorithm, reproducible bool) {
		if t.Failed() || reproducible && forced != plan.Chain.TwoLevel() {
			return
		}
		jobs++
		calls := rapid.SliceOfN(modelCalls(512<<10), 20, 20).Example(jobs)
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		var ranks sync.WaitGroup
		for rank := range hosts {
			if hosts[rank] != host {
				continue
			}
			ranks.Go(func() {
				c, err := joinOnHosts(ctx, jobs, rank, len(hosts))
				if err == nil {
					err = keepsPromises(ctx, c, forced, reproducible)
				}
				if err == nil {
					err = runScript(ctx, c, calls, reproducible)
				}
				if err = errors.Join(err, c.Close()); err != nil {
					t.Errorf("%s, rank %d: %v", forced, rank, err)
				}
			})
		}
		ranks.Wait()
	})
}
