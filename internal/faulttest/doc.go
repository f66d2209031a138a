// Package faulttest has only tests. They kill, freeze and cut off real ranks at random moments, on three test hosts.
// The faults are seeded. These flags for go test run them at full length:
//
//	-run Fault -faults 1000 -jobs 16 -silence 2s
//
// After kills, freezes and cut links, the results, the blame and the survivors must be right, nothing may leak or be written
// late, and errors must come within the limits of the manual.
//
//	-run Outages -disruptions 100 -outage 0.75 -jobs 8
//
// Outages and resets may exclude no rank, and an outage may fail no call.
//
//	-run Elastic -changes 1000 -silence 2s
//
// Ranks are lost and join at any moment. After each step, all members must have the bits of a sequential model.
package faulttest
